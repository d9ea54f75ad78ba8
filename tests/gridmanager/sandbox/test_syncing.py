"""No stage-out goes on before its drafts are on the disk, whoever has flushed them. The syncs are fakes."""

import errno

import pytest

from gridmanager.sandbox import syncing


@pytest.fixture
def done(monkeypatch):
    monkeypatch.setattr(syncing, "sync_all", lambda paths: log.append("own sync"))
    monkeypatch.setattr(syncing, "sync_file_system", lambda path: log.append("shared sync"))
    return (log := [])


def work(path, done):
    path.write_text("content")
    try:
        yield from syncing.durable([path])
    except OSError as error:
        return error.errno, error.filename
    done.append("named")
    return path.name


@pytest.mark.parametrize(
    ("count", "expected"), [(3, ["own sync", "named"] * 3), (60, ["shared sync"] + ["named"] * 60)]
)
def test_many_share_one_sync(count, expected, tmp_path, done):
    names = list(map(str, range(count)))
    assert syncing.together([work(tmp_path / name, done) for name in names]) == names
    assert done == expected


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOENT])
def test_a_shared_sync_that_fails_is_not_taken_for_done(code, tmp_path, done, monkeypatch):
    def fail(path):
        raise OSError(code, "trouble")

    monkeypatch.setattr(syncing, "sync_file_system", fail)
    results = syncing.together([work(tmp_path / str(number), done) for number in range(60)])
    if code == errno.EIO:
        assert not done and results == [(code, str(tmp_path / str(number))) for number in range(60)]
    else:
        assert done == ["own sync", "named"] * 60
