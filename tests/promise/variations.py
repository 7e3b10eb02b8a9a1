"""Drawn evaluations with adapters, with models that see their padding, and with other people's collators."""

import copy
import functools
import random
import warnings

import peft
import torch
import transformers as tf
from torch.nn.utils.rnn import pad_sequence

from tests.other_collators import flatten
from tests.promise.evaluating import EXPECTED, Evaluation
from tests.promise.language_tasks import causal, labels_of_next_tokens
from tests.promise.tasks import IGNORE, by_class, classify, forward, model_of, tag
from tests.support import word_tokenizer

PROMPT_TOKENS, TOKENIZER = 3, word_tokenizer()
ATTENTION = ["value", "v_lin", "c_attn", "v_proj"]
PEFT_TASKS = {"classify": "SEQ_CLS", "tag": "TOKEN_CLS", "causal": "CAUSAL_LM"}
# What gets into each position from the padding: its values, only its amount, or either from some width on.
LEAKS = {
    "values": lambda states: states + states.mean(1, keepdim=True),
    "amount": lambda states: states + torch.arange(states.shape[-1]).mul(states.shape[1]).sin() / 2,
    "when wide": lambda states: states + states.flip(-1) * (states.shape[1] > 8),
}


@functools.cache
def varied_model(model, task, adapter, leak):
    model = copy.deepcopy(model_of(*model))
    if leak:
        model.get_input_embeddings().register_forward_hook(lambda _, __, states: LEAKS[leak](states))
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # peft says that GPT-2's weights are transposed.
        if adapter == "lora":
            config = peft.LoraConfig(task_type=PEFT_TASKS[task], target_modules=ATTENTION, init_lora_weights=False)
            model = peft.get_peft_model(model, config)
        elif adapter == "prompt":
            sizes = {"num_layers": 2, "token_dim": 16, "num_attention_heads": 2}
            config = peft.PromptTuningConfig(task_type=PEFT_TASKS[task], num_virtual_tokens=PROMPT_TOKENS, **sizes)
            model = peft.get_peft_model(model, config)
    return model.eval()


def _inputs(row, is_causal):
    ids = torch.as_tensor(row["input_ids"]).tolist()
    labels = [IGNORE, *labels_of_next_tokens(row)] if is_causal else row.get("labels", row.get("label"))
    return {"input_ids": ids, "labels": torch.as_tensor(labels).tolist()}


def _padded(rows, side="right", masks=True):
    def pad(values, fill):
        values = [torch.as_tensor(own) for own in values]
        return pad_sequence(values, True, fill, side) if values[0].ndim else torch.stack(values)

    ids = pad([row["input_ids"] for row in rows], 0)
    mask = {"attention_mask": (ids != 0).long()} if masks else {}
    return {"input_ids": ids, **mask, "labels": pad([row["labels"] for row in rows], IGNORE)}


def _stock(rows):
    has_tags = isinstance(rows[0]["labels"], list) and isinstance(rows[0]["labels"][0], int)
    kind = tf.DataCollatorForTokenClassification if has_tags else tf.DataCollatorWithPadding
    return kind(TOKENIZER, pad_to_multiple_of=4)(rows)


COLLATORS = {
    "stock": _stock,
    "own": _padded,
    "own, on the left": functools.partial(_padded, side="left"),
    "without a mask": functools.partial(_padded, masks=False),
    "without a mask, and by lookup": functools.partial(_padded, masks=False),
    "flattening": flatten,
}


class Varied(Evaluation):
    kinds = (classify, tag, causal)

    def __init__(self, seed):
        super().__init__(seed)
        rng, task = random.Random(f"varied {seed}"), self.told["task"]
        self.style = rng.choice([None] * 4 + [name for name in COLLATORS if name != "flattening" or task == "causal"])
        # With labels for each token, the model's own loss would score the prompt's positions too.
        takes_prompt = task == "classify" or (task == "causal" and self.style is None)
        self.adapter = rng.choice([None, "lora", *["prompt"] * takes_prompt])
        self.leak = rng.choice([None, None, *LEAKS])
        if self.style is not None:
            self.max_length, self.task.collator = None, {}
        if self.style is not None and "lookup" in self.style:
            self.keep = [name for name in self.keep if name not in ("input_ids", *self.extras)]
        if self.adapter == "prompt" and task == "causal":
            self.task.reference = _after_the_prompt
        # Under a prompt, a decoder's classifier gets no ids to find its padding by, and reads the last position.
        reads_last = (task, self.adapter) == ("classify", "prompt") and self.task.model[0] in ("gpt2", "llama")
        if self.leak or reads_last or self.style not in (None, "stock", "own", "own, on the left"):
            self.notices = f"{EXPECTED}|.*, so rows run "
        for attempt in self.attempts:
            attempt["collator"]["pack"] &= not self.leak and self.adapter != "prompt"  # Packing refuses such a model.
            attempt["wrapper"] = None if self.adapter and attempt["wrapper"] == "fsdp" else attempt["wrapper"]
        self.told |= {"collator": self.style, "adapter": self.adapter, "leak": self.leak}

    def model(self):
        return varied_model(self.task.model, self.told["task"], self.adapter, self.leak)

    def data(self):
        return [{"n": row["n"]} for row in self.rows] if "lookup" in (self.style or "") else self.rows

    def collator(self, attempt):
        if self.style is None:
            return super().collator(attempt)
        inputs = [_inputs(row, self.told["task"] == "causal") for row in self.rows]
        return lambda rows: COLLATORS[self.style]([inputs[row["n"]] for row in rows])


def _after_the_prompt(model, row, _):
    found = forward(model, row)
    return found | by_class(found["logits"][PROMPT_TOKENS:-1], labels_of_next_tokens(row))
