import pytest

from backends.gateways.identity import GatewayIdentity
from credentials import renewal, sources
from gahp.messages import Code
from gahp.server import Failure
from tests.credentials.peers import make_token


async def test_an_expired_credential_is_renewed_if_it_can_be_and_otherwise_named(tmp_path, monkeypatch):
    monkeypatch.setenv("GRID_HOME", str(tmp_path / "state"))
    path, issued = tmp_path / "token", tmp_path / "issued"
    issued.write_text(make_token())
    renewal.set_up(path, sources.Command("token", f"cat {issued}", str(tmp_path)))

    path.write_text(make_token(-600))
    issued.write_text(fresh := make_token())
    identity = GatewayIdentity(str(path), None)
    await identity.check()
    assert path.read_text().strip() == fresh

    path.write_text(make_token(-600))
    issued.unlink()
    with pytest.raises(Failure, match=r"has expired, and renewing it failed.*grid token renew") as raised:
        await GatewayIdentity(str(path), None).check()
    assert raised.value.code == Code.DENIED
