from tests.gridmanager.queue.conftest import in_postgresql, in_sqlite, place  # noqa: F401
