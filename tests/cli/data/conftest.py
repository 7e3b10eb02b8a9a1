import pytest

from batchloom.cli.data.options import Dialect
from batchloom.cli.data.sources import open_table
from tests.cli.data.samples import columns_of


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return save


@pytest.fixture
def table(save):
    return lambda name, content, **dialect: open_table([save(name, content)], Dialect(**dialect))


@pytest.fixture
def read(table):
    """A file's columns by name."""
    return lambda name, content, **dialect: columns_of(table(name, content, **dialect))
