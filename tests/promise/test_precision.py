"""In half precision the check gives no false alarm, and still finds a model that sees its padding.

BATCHLOOM_DRAWS and BATCHLOOM_SEEDS work as in test_promise.py, with a quarter of the draws.
"""

import contextlib
import os
import random

import pytest
import torch

import batchloom as bl
from tests.promise.draws import draw_budget
from tests.promise.test_promise import seeds
from tests.support import a_class, tags, tiny, token_rows

# The dtype, whether autocast gives it, and the rounding allowed as a share of a row's largest logit.
PRECISIONS = {
    "bfloat16": (torch.bfloat16, False, 0.06),
    "float16": (torch.float16, False, 0.01),
    "autocast to bfloat16": (torch.bfloat16, True, 0.06),
    "autocast to float16": (torch.float16, True, 0.01),
}
# The families, the head, and the fields of a row.
TASKS = {
    "classes": (["bert", "roberta", "distilbert", "gpt2", "llama"], "ForSequenceClassification", {"label": a_class}),
    "tags": (["bert", "distilbert", "gpt2"], "ForTokenClassification", {"labels": tags}),
    "language": (["gpt2", "llama"], "ForCausalLM", {}),
}
SEEDS = seeds() if os.environ.get("BATCHLOOM_SEEDS") else seeds()[: len(seeds()) // 4]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


class Draw:
    def __init__(self, seed, device, precisions):
        self.rng = rng = random.Random(seed)
        self.precision, self.task, self.device = rng.choice(precisions), rng.choice(list(TASKS)), device
        families, head, fields = TASKS[self.task]
        self.family, (dtype, autocasts, self.tolerance) = rng.choice(families), PRECISIONS[self.precision]
        self.model = tiny(self.family, head, num_labels=3, initializer_range=0.15).to(device)
        for weight in () if autocasts else self.model.parameters():
            weight.data = weight.data.to(dtype)
        self.rows = token_rows([rng.randint(2, 30) for _ in range(rng.randint(4, 9))], seed, **fields)
        self.autocast = torch.autocast(device, dtype) if autocasts else contextlib.nullcontext()
        if autocasts and rng.random() < 0.5:  # Inside the forward pass, and back to float32, as accelerate has it.
            self.model.forward, self.autocast = self.autocast(self.model.forward), contextlib.nullcontext()
            self.model.register_forward_hook(lambda _, __, made: type(made)(logits=made.logits.float()))
        print(f"BATCHLOOM_SEEDS={seed} draws {self.family} for {self.task} in {self.precision}")

    def evaluate(self, collator=None, **options):
        """It holds the logits to those of each row alone, and says how the rows ran."""
        with self.autocast, torch.no_grad():
            results = bl.evaluate(self.model, self.rows, collator, keep="logits", loss=False, **options)
            for row, found in zip(self.rows, results.column("logits"), strict=True):
                expected = self.model(torch.tensor([row["input_ids"]], device=self.device)).logits[0].float().cpu()
                assert (found - expected).abs().max() <= self.tolerance * max(expected.abs().max(), 0.5)
        return results.stats["batching"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_sound_model_stays_batched_and_gives_each_row_its_own(seed, device):
    draw = Draw(seed, device, list(PRECISIONS))
    packs = draw.task == "language" and draw.rng.random() < 0.6
    collator = bl.Collator(pack=packs, multiple_of=draw.rng.choice([None, 8]))
    budget = {"max_tokens": 64} if packs else draw_budget(draw.rng, len(draw.rows))
    assert draw.evaluate(collator, **budget) == ("packed" if packs else "padded")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", SEEDS[: max(len(SEEDS) // 2, 1)])
def test_a_model_that_sees_its_padding_is_caught_in_bfloat16(seed, device):
    draw = Draw(seed, device, ["bfloat16", "autocast to bfloat16"])
    share = draw.rng.choice([0.2, 1.0])
    # Each position gets some of the mean over all positions, padding included.
    draw.model.get_input_embeddings().register_forward_hook(
        lambda _, __, states: states + share * states.mean(1, keepdim=True)
    )
    with pytest.warns(bl.BatchWarning, match="changes the output"):
        assert draw.evaluate(batch_size=4) in ("equal shapes", "alone")
