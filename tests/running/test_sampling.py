import pytest
import torch
import transformers

from batchloom.running.executors.sampling import Sampler


@pytest.mark.parametrize("levels", [2, 40, 10**6], ids=["long ties", "short ties", "no ties"])
@pytest.mark.parametrize("top_k", [0, 3, 150])
def test_a_draw_is_that_from_the_whole_warped_vocabulary(levels, top_k):
    scores = torch.randint(levels, (12, 200), generator=torch.Generator().manual_seed(0)) * 4 / levels
    scores[0, 2:] = -torch.inf
    sampler = Sampler({"temperature": 0.7, "top_k": top_k}.get, has_top_k=True)
    found = sampler.processor(range(12))(None, scores)

    expected = transformers.TemperatureLogitsWarper(0.7)(None, scores)
    expected = transformers.TopKLogitsWarper(top_k or 200)(None, expected)
    for seed, row in enumerate(expected):
        row -= torch.empty(200).exponential_(generator=torch.Generator().manual_seed(seed)).log()
    torch.testing.assert_close(found, expected)
