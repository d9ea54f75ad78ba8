"""A transfer renews the operator's own token, which no job names."""

from credentials import inspect, renewal, sources
from gridmanager.config.data import DataConfig
from gridmanager.data.reach import Access, Reach
from gridmanager.jobs.locations import Location
from tests.credentials.peers import make_token


def test_a_spent_token_is_renewed_before_its_use_and_a_failure_is_not_repeated_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("GRID_HOME", str(tmp_path))
    token, fresh, calls = (tmp_path / name for name in ("token", "fresh", "calls"))
    fresh.write_text(make_token(3600))
    renewal.set_up(token, sources.Command("token", f"echo >>{calls}; cat {fresh}"))
    config = DataConfig.read({"endpoints": {"http://127.0.0.1:1": {"token_file": str(token)}}})
    reach = Reach(lambda: config, tmp_path, None)

    def use_spent_token():
        token.write_text(make_token(-5))
        reach.endpoint(Location.parse("http://127.0.0.1:1/a"), Access(), lambda: None)
        return inspect(token).expires > inspect(token).issued

    assert use_spent_token()
    fresh.unlink()
    assert [use_spent_token(), use_spent_token()] == [False, False]
    assert calls.read_text() == "\n" * 3
