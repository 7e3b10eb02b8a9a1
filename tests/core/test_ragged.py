import numpy as np
import pytest
import torch

from batchloom import BatchError
from batchloom.core.layout import Layout
from batchloom.core.ragged import Ragged


def ragged_of(rows):
    return Ragged(torch.cat([row.reshape(-1) for row in rows]), Layout(np.array([row.shape for row in rows])))


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.bfloat16, torch.float64, torch.complex64])
@pytest.mark.parametrize("most", [4, 30], ids=["masked copy", "block copy"])
@pytest.mark.parametrize("left_axes", [(), (0,), (1, 2)])
def test_padding_matches_torch_and_unpadding_undoes_it(dtype, most, left_axes):
    shapes = np.random.default_rng(most).integers(0, most, (6, 3))
    rows = [torch.randint(2, 90, tuple(shape)).to(dtype) for shape in shapes]
    widths = (shapes.max(0) + np.array([1, 0, 2])).tolist()

    padded = ragged_of(rows).pad(1, widths, left_axes)

    for row, found in zip(rows, padded, strict=True):
        gaps = [
            (width - size, 0) if axis in left_axes else (0, width - size)
            for axis, (width, size) in enumerate(zip(widths, row.shape, strict=True))
        ]
        assert torch.equal(found, torch.nn.functional.pad(row, sum(reversed(gaps), ()), value=1))
    back = Ragged.unpad(padded, Layout(shapes), left_axes)
    assert all(torch.equal(back[index], row) for index, row in enumerate(rows))


@pytest.mark.parametrize("lengths", [[3, 3], [3, 1]])
def test_unpadded_values_hold_no_reference_to_the_padded_tensor(lengths):
    padded = torch.ones(2, 3)
    ragged = Ragged.unpad(padded, Layout(np.array(lengths)[:, None]))
    padded.zero_()
    assert ragged.values.tolist() == [1] * sum(lengths)


@pytest.mark.parametrize(("dtype", "fill"), [(torch.uint8, -100), (torch.bool, 2), (torch.int64, 0.5)])
def test_a_fill_that_the_dtype_would_change_is_refused(dtype, fill):
    with pytest.raises(BatchError, match="cannot hold"):
        ragged_of([torch.ones(1, dtype=dtype), torch.ones(2, dtype=dtype)]).pad(fill)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int64, torch.complex128])
@pytest.mark.parametrize("number", [0, 1, 2, 900])
@pytest.mark.parametrize("size", [4, 600], ids=["short rows", "long rows"])
def test_taken_rows_are_a_copy_of_those_rows(dtype, number, size):
    rng = np.random.default_rng(number)
    rows = [torch.from_numpy(rng.integers(3, size=length)).to(dtype) for length in rng.integers(size, size=600)]
    ragged, indices = Ragged(torch.cat(rows), Layout(np.array([row.shape for row in rows]))), rng.choice(600, number)
    taken = ragged.take(indices)
    assert (taken.values.dtype, taken.tolist()) == (dtype, [rows[index].tolist() for index in indices])
    taken.values.zero_()
    assert torch.equal(ragged.values, torch.cat(rows))
