import pytest

from tests.gridmanager.sandbox.deliveries import SubmitFolder


@pytest.fixture
def place(tmp_path):
    return SubmitFolder(tmp_path)
