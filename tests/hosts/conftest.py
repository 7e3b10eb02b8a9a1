import pytest

from tests.distributed import ranks


@pytest.fixture(scope="module", autouse=True)
def stop_ranks():
    """The hosts leave settings behind in a rank's process, which other tests must not meet."""
    yield
    ranks.stop()
