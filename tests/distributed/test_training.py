import itertools
import random

import pytest
import torch
import torch.distributed as dist

import batchloom as bl
from tests.distributed.ranks import on_ranks
from tests.support import assert_close, random_lengths, tiny, token_rows


@pytest.fixture
def loaders(monkeypatch):
    """One loader for each rank. They never talk, so the launcher's variables are all that they need."""

    def make(size, data, **options):
        monkeypatch.setenv("WORLD_SIZE", str(size))
        for rank in range(size):
            monkeypatch.setenv("RANK", str(rank))
            yield bl.loader(data(), bl.Collator(objective=bl.CausalLM()), shard=True, **options)

    return lambda *args, **options: list(make(*args, **options))


def test_equal_steps_each_row_once_and_fillers_only_where_splitting_cannot_do(loaders):
    for seed in range(200):
        rng = random.Random(seed)
        size, rows, form = (
            rng.randint(2, 5),
            token_rows(random_lengths(rng.randint(0, 30), 9, seed)),
            rng.choice([list, iter]),
        )
        options = {
            **rng.choice([{"max_tokens": rng.randint(1, 40)}, {"batch_size": rng.randint(1, 6)}]),
            "window": rng.choice([None, 7]),
        }
        made = loaders(size, lambda: form(rows), shuffle=True, **options)  # noqa: B023
        epochs = [list(loader) for loader in made]
        batches = list(itertools.chain(*epochs))
        assert len(set(map(len, epochs))) == 1, seed
        assert form is iter or len(made[0]) == len(epochs[0]), seed
        assert sorted(row for batch in batches for row in batch.row_ids) == list(range(len(rows))), seed
        fillers = [batch for batch in batches if not batch.weight]
        assert len(fillers) < size
        assert all((batch["labels"] == -100).all() and batch.rows() == [] for batch in fillers)
        if fillers and options["window"] is None:
            assert all(batch.num_rows == 1 for batch in batches), seed


def test_every_rank_resumes_from_rank_0s_state_but_not_on_more_ranks(loaders):
    rows, options = token_rows(random_lengths(50)), {"max_tokens": 40, "shuffle": True}
    before = loaders(3, lambda: rows, **options)
    whole = [[batch.row_ids for batch in loader] for loader in before]
    list(itertools.islice(before[0], 2))
    for loader, expected in zip(loaders(3, lambda: rows, **options), whole, strict=True):
        loader.load_state_dict(before[0].state_dict())
        assert [batch.row_ids for batch in loader] == expected[2:]
    with pytest.raises(bl.BatchError, match="ranks was 3 and is 4"):
        loaders(4, lambda: rows, **options)[0].load_state_dict(before[0].state_dict())


def gradients(_, rows, pack):
    model, steps = torch.nn.parallel.DistributedDataParallel(tiny("gpt2", "ForCausalLM")), []
    for batch in bl.loader(
        rows, bl.Collator(objective=bl.CausalLM(), pack=pack), max_tokens=24, shuffle=True, shard=True
    ):
        targets = (batch["labels"][:, 1:] != -100).sum()
        dist.all_reduce(targets)
        model.zero_grad()
        (model(**batch, num_items_in_batch=targets).loss * dist.get_world_size()).backward()
        steps.append((bl.gather(batch.row_ids), [weight.grad.clone() for weight in model.parameters()]))
    return steps


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("lengths", [[2 + n for n in random_lengths(14)], [20] * 4], ids=["split", "fillers"])
def test_the_token_weighted_gradient_is_that_of_one_process(pack, lengths):
    rows, model = token_rows(lengths), tiny("gpt2", "ForCausalLM")
    steps = on_ranks(3, gradients, rows, pack)[0]
    assert sorted(row for row_ids, _ in steps for row in row_ids) == list(range(len(rows)))
    for row_ids, found in steps:
        model.zero_grad()
        for ids in (torch.tensor([rows[row]["input_ids"]]) for row in row_ids):
            share = (ids.shape[1] - 1) / sum(lengths[row] - 1 for row in row_ids)
            (model(ids, labels=ids).loss * share).backward()
        assert_close(found, [weight.grad for weight in model.parameters()], 1e-4)
