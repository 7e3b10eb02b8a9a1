import pytest
import torch

import batchloom as bl
from batchloom.core import codec


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.int64, torch.bfloat16, torch.complex64])
def test_a_plain_dtype_is_found_by_its_name(dtype):
    assert codec.dtype_named(codec.dtype_name(dtype)) is dtype


@pytest.mark.parametrize("name", ["qint8", "quint4x2", "bits8", "uint1", "tensor"])
def test_other_dtypes_are_refused(name):
    with pytest.raises(bl.BatchError, match=name):
        codec.dtype_named(name)
