import pytest

from tests.distributed import ranks


@pytest.fixture(scope="session", autouse=True)
def stop_ranks():
    yield
    ranks.stop()
