import importlib
import sys
from importlib import metadata

import pytest


@pytest.mark.parametrize(
    ("adapter", "package", "found", "message"),
    [
        ("hf", "transformers", "4.9.2", 'but 4.9.2 is installed. Run: pip install "transformers>=4.50"'),
        ("hf", "accelerate", None, 'but it is not installed. Run: pip install "accelerate>=1.4"'),
        ("lightning", "lightning", "2.3.3", 'but 2.3.3 is installed. Run: pip install "lightning>=2.4"'),
    ],
)
def test_an_old_or_missing_host_says_what_to_install(monkeypatch, adapter, package, found, message):
    def version(name):
        if name == package and found is None:
            raise metadata.PackageNotFoundError(name)
        return found if name == package else "99.0"

    monkeypatch.setattr(metadata, "version", version)
    monkeypatch.delitem(sys.modules, f"batchloom.{adapter}", raising=False)
    with pytest.raises(ImportError, match=message):
        importlib.import_module(f"batchloom.{adapter}")
