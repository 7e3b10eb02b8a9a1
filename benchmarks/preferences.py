"""Training SmolLM2-135M with shared prompts: DPO beside trl, groups of completions beside packs, and chats beside trl.

Each contender takes one optimiser step over the same rows. All have the same weights and one AdamW, at a learning rate
of 0, so a step does the usual work and the gradients can be compared.
"""

import copy
import io
import json
import tempfile
import time
from contextlib import redirect_stderr
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

import datasets
import torch
import transformers
import trl

import batchloom as bl
from batchloom import hf
from benchmarks.harness import mebibytes, public_data, race, report

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMPLETIONS, CHATS, BUDGET, ROUNDS = 8, 4, 512, 3
OURS = "batchloom, shared"


class Step(NamedTuple):
    seconds: float
    norm: float


class Clock(transformers.TrainerCallback):
    """From the first batch to the end of the optimiser's step. What `train()` does once for a run is left out."""

    def on_epoch_begin(self, *_, **__):
        self.started = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.seconds = time.perf_counter() - self.started


class Training:
    def __init__(self, folder):
        self.tokenizer, self.folder = transformers.AutoTokenizer.from_pretrained(MODEL), folder
        self.model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.0, fused=True)
        self.bf16 = False

    def twin(self):
        """Trainers change a model's `forward`, so each gets modules of its own around the same weights."""
        return copy.deepcopy(self.model, {id(weight): weight for weight in self.model.parameters()})

    def trainer(self, kind, config, rows, options=None, **arguments):
        """A function that takes the step."""
        quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1, "use_cpu": True}
        arguments = config(
            self.folder, num_train_epochs=1, bf16=self.bf16, activation_checkpointing=False, **quiet, **arguments
        )
        data = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": self.tokenizer}
        made = kind(self.twin(), args=arguments, optimizers=(self.optimizer, None), **data, **options or {})
        made.remove_callback(transformers.PrinterCallback)
        made.add_callback(clock := Clock())

        def train():
            made.train()
            (norm,) = [log["grad_norm"] for log in made.state.log_history if "grad_norm" in log]
            return Step(clock.seconds, norm)

        return train

    def loop(self, rows, collator, loss_of, budget=BUDGET):
        """The same for a plain loop."""
        model = self.twin()
        collator.bind_model(model)

        def step():
            started = time.perf_counter()
            for batch in bl.loader(rows, collator, max_tokens=budget):
                with torch.autocast("cpu", enabled=self.bf16):
                    loss = loss_of(bl.log_probs(model, batch), batch).sum() / len(rows)
                loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
            return Step(time.perf_counter() - started, norm.item())

        return step


def lines_of(name):
    with public_data(name).open(encoding="utf-8") as lines:
        return list(map(json.loads, lines))


def from_arc(tokenizer):
    """Each question whose prompt is four fifths or more of every sequence: its right choice, then wrong ones.

    Past a question's own choices come the next question's.
    """
    questions = lines_of("arc/easy-validation.jsonl")
    for own, *others in zip(questions, questions[1:], questions[2:], strict=False):
        texts = [text for question in (own, *others) for text in question["choices"]["text"]]
        texts.insert(0, texts.pop(own["choices"]["label"].index(own["answerKey"])))
        prompt = tokenizer.encode(f"Question: {own['question']}\nAnswer:")
        completions = [tokenizer.encode(f" {text}{tokenizer.eos_token}") for text in texts[:COMPLETIONS]]
        if len(prompt) >= 4 * max(map(len, completions)):
            yield prompt, completions


def from_gsm8k(tokenizer):
    """Prompts of just four fifths: questions, with the start of their own solutions and of the next ones."""
    problems = lines_of("gsm8k/test.jsonl")
    for number, problem in enumerate(problems):
        prompt = tokenizer.encode(problem["question"])
        answers = [tokenizer.encode(f" {other['answer']}") for other in problems[number : number + COMPLETIONS]]
        yield prompt, [[*ids[: len(prompt) // 4 - 1], tokenizer.eos_token_id] for ids in answers]


def scored(prompt, completion):
    return {"input_ids": prompt + completion, "completion_mask": [0] * len(prompt) + [1] * len(completion)}


def positions(rows, collator):
    return sum(batch["input_ids"].numel() for batch in bl.loader(rows, collator, max_tokens=BUDGET))


def race_steps(title, contenders, peer):
    """Seconds a step. All must find the peer's gradient."""
    seconds, steps = race(title, contenders, ROUNDS, seconds_in=attrgetter("seconds"))
    norms = {name: step.norm for name, step in steps.items()}
    print(f"  gradient norms: {', '.join(f'{norm:.4f}' for norm in norms.values())}")
    torch.testing.assert_close(norms, dict.fromkeys(norms, norms[peer]), rtol=0.03, atol=0)
    return seconds


def best_of(contenders):
    return min(contenders, key=lambda name: contenders[name]().seconds)


def report_sharing(title, contenders, peer, tokens_saved, at_least):
    seconds = race_steps(title, contenders, peer)
    report("tokens, beside ours", tokens_saved)
    report(title, seconds[peer] / seconds[OURS], at_least=at_least)


def dpo_loss(scores, batch):
    chosen, rejected = (scores - batch["ref_log_prob"]).unbind(1)
    return -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected))


def dpo_trainer(training, pairs, size):
    """With the reference's scores made beforehand, no checkpointing, and no padding beyond a batch's longest row."""
    decode, pairs = training.tokenizer.decode, sorted(pairs, key=lambda pair: -len(pair[0]))
    rows = [{"prompt": decode(prompt), "chosen": decode(own[0]), "rejected": decode(own[1])} for prompt, own in pairs]
    sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": len(rows) // size}
    best = {"precompute_ref_log_probs": True, "pad_to_multiple_of": None, "train_sampling_strategy": "sequential"}
    with redirect_stderr(io.StringIO()):  # Its progress bar for the reference has no switch.
        return rows, training.trainer(trl.DPOTrainer, trl.DPOConfig, rows, **sizes, **best)


def dpo(training, name, pairs, size, at_least):
    texts, theirs = dpo_trainer(training, pairs, size := min(size, len(pairs)))
    rows = bl.encode(texts, training.tokenizer, separator="")
    collator = bl.Collator(objective=bl.Choices(), pack=True, share=True)
    with torch.autocast("cpu", enabled=training.bf16):
        reference = bl.evaluate(training.model, rows, collator, keep=["log_prob"], progress=False)
    rows, peer = reference.join(rows, prefix="ref_"), f"DPOTrainer, sorted, {size} pairs a batch"
    contenders = {peer: theirs, OURS: training.loop(rows, collator, dpo_loss)}
    tokens = sum(len(ids) for row in rows for ids in row["input_ids"])
    report_sharing(f"DPO on {name}", contenders, peer, tokens / positions(rows, collator), at_least)
    widths = [max(map(len, row["input_ids"])) for row in rows]
    padded = sum(2 * size * max(widths[start : start + size]) for start in range(0, len(rows), size))
    answers = sum(sum(mask) for row in rows for mask in row["completion_mask"])
    print(f"  {tokens:,} tokens, of which {1 - answers / tokens:.1%} are prompts; trl pads them to {padded:,}")


def groups(training, name, prompts, at_least):
    rows = [scored(prompt, own) for prompt, each in prompts for own in each]
    shared, packed = bl.Collator(pack=True, share=True), bl.Collator(pack=True)
    loops = {budget: training.loop(rows, packed, lambda scores, _: -scores, budget) for budget in (BUDGET // 2, BUDGET)}
    contenders = {"packed rows": loops[best_of(loops)], OURS: training.loop(rows, shared, lambda scores, _: -scores)}
    saved = positions(rows, packed) / positions(rows, shared)
    report_sharing(f"{COMPLETIONS} completions on {name}", contenders, "packed rows", saved, at_least)


def chats(training):
    """Both trainers get the same tokens and labels, and take one step over all their packs."""
    turns = [{"user": row["question"], "assistant": row["answer"]} for row in lines_of("gsm8k/test.jsonl")[:CHATS]]
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat.items()]} for chat in turns]
    rows = [
        {name: row[name] for name in ("input_ids", "completion_mask")} for row in bl.encode(rows, training.tokenizer)
    ]
    step, peer, packed = {"gradient_accumulation_steps": CHATS}, "SFTTrainer, packing", "batchloom, packed"
    packing = {"packing": True, "max_length": BUDGET, "per_device_train_batch_size": 1, "pad_to_multiple_of": None}
    contenders = {
        peer: training.trainer(trl.SFTTrainer, trl.SFTConfig, rows, completion_only_loss=True, **packing, **step)
    }
    collators = {name: bl.Collator(pack=True, share=name == OURS) for name in (packed, OURS)}
    for name, collator in collators.items():
        options = {"data_collator": collator, "max_tokens": BUDGET}
        contenders[name] = training.trainer(hf.Trainer, transformers.TrainingArguments, rows, options, **step)
    peaks = {}

    def watched(name):
        before, step = mebibytes("VmRSS"), contenders[name]()
        peaks.setdefault(name, mebibytes("VmHWM") - before)
        return step

    seconds = race_steps("Fine-tuning on chats", {name: partial(watched, name) for name in contenders}, peer)
    report("fine-tuning on packed chats", seconds[peer] / seconds[packed], at_least=0.85)
    report("memory for packed chats, over trl's", peaks[packed] / peaks[peer], at_most=1)
    report("fine-tuning on shared chats", seconds[peer] / seconds[OURS])
    report("tokens, beside the shared ones", positions(rows, collators[packed]) / positions(rows, collators[OURS]))


def trls_best(training, pairs):
    """The precision and the batch size in which one of its steps is quickest."""
    trainers = {}
    for training.bf16, size in [(False, 2), (False, 4), (True, 2), (True, 4), (True, 8)]:
        trainers[training.bf16, size] = dpo_trainer(training, pairs, size)[1]
    dpo_trainer(training, pairs[:1], 1)[1]()  # The optimiser makes its state.
    return best_of(trainers)


def main():
    with tempfile.TemporaryDirectory() as folder:
        training = Training(folder)
        arc, gsm8k = (list(islice(source(training.tokenizer), 8)) for source in (from_arc, from_gsm8k))
        training.bf16, size = trls_best(training, arc)
        print(f"\nAll train in {'bfloat16 autocast' if training.bf16 else 'float32'}, in which trl is quickest")
        dpo(training, "ARC-Easy", arc, size, at_least=2.05)
        dpo(training, "GSM8K", gsm8k[:4], size, at_least=None)
        groups(training, "ARC-Easy", arc[:3], at_least=2.95)
        groups(training, "GSM8K", gsm8k[:2], at_least=None)
        chats(training)
