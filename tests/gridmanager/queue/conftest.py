import pytest

from gridmanager.config.database import DatabaseConfig
from gridmanager.queue.database import Database
from gridmanager.queue.queue import Queue


class Place:
    """Where a queue is kept: a path, or a URL. Opening it again is a restart."""

    def __init__(self, where):
        self.where = where
        self._open = None

    def database(self):
        self.close()
        if isinstance(self.where, str):
            from gridmanager.queue.postgresql import PostgresSession

            session = PostgresSession(DatabaseConfig.read({"url": self.where}))
            assert session.take() is None
            self._open = Database(session)
        else:
            self._open = Database(self.where)
        return self._open

    def queue(self):
        return Queue(self.database())

    def close(self):
        if self._open:
            self._open.close()


@pytest.fixture
def in_sqlite(tmp_path):
    yield (place := Place(tmp_path / "queue"))
    place.close()


@pytest.fixture
def in_postgresql(postgres):
    yield (place := Place(postgres.database()))
    place.close()


@pytest.fixture(params=["sqlite", "postgresql"])
def place(request):
    return request.getfixturevalue(f"in_{request.param}")
