"""`python -m benchmarks.gpu`: batchloom beside a plain loop on a GPU, with random weights, so that nothing is fetched.

`--device cpu --tiny` takes the same path in seconds, and its figures mean nothing.
"""

import argparse
import random
import statistics
import sys
import time

import torch
import transformers as tf

import batchloom as bl
from benchmarks import harness

BATCH_SIZE, NEW_TOKENS = 32, 32
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 99}
LLAMA = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 16, "num_attention_heads": 16}


def build(family, head, options, **sizes):
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(family, pad_token_id=0, eos_token_id=None, **(TINY if options.tiny else sizes))
    return getattr(tf, f"AutoModel{head}").from_config(config, dtype=torch.bfloat16).to(options.device).eval()


def long_tailed(model, number, options):
    rng, (number, longest) = random.Random(0), (6, 24) if options.tiny else (number, 512)
    lengths = (min(2 + int(rng.lognormvariate(0, 0.8) * longest / 8), longest) for _ in range(number))
    return [{"input_ids": rng.choices(range(1, model.config.vocab_size), k=length)} for length in lengths]


def padded(rows, device, by_length=False, side="right"):
    """Each batch's places among the rows, and its inputs."""
    order = sorted(range(len(rows)), key=lambda row: -len(rows[row]["input_ids"]) * by_length)
    for places in (order[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE)):
        ids = [torch.tensor(rows[place]["input_ids"]) for place in places]
        ids = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_side=side).to(device)
        yield places, {"input_ids": ids, "attention_mask": (ids != 0).long()}


def race(title, rows, loop, ours, options):
    """Every contender's result. Each ends with its result on the CPU, so the device has finished when it is timed."""
    contenders = {"a loop in input order": lambda: loop(False), "a loop by length": lambda: loop(True), **ours}
    on_gpu, tokens = options.device.type == "cuda", sum(len(row["input_ids"]) for row in rows)
    seconds, results, peaks = {name: [] for name in contenders}, {}, dict.fromkeys(contenders, "")
    for _ in range(1 + options.rounds):  # The first round warms the kernels up.
        for name, function in contenders.items():
            if on_gpu:
                torch.cuda.reset_peak_memory_stats(options.device)
            started = time.perf_counter()
            results[name] = function()
            seconds[name].append(time.perf_counter() - started)
            if on_gpu:
                peaks[name] = f"{torch.cuda.max_memory_allocated(options.device) / 2**20:>9,.0f} MiB at most"
    print(f"\n{title}: {len(rows):,} rows, {tokens:,} tokens (median of {options.rounds})")
    for name, times in seconds.items():
        print(f"  {name:<32}{statistics.median(times[1:]):>8.2f} s{peaks[name]}", flush=True)
    return results["a loop in input order"], [results[name] for name in ours]


def classify(options):
    model = build("bert", "ForSequenceClassification", options)
    rows = long_tailed(model, 8192, options)

    def loop(by_length):
        made = {}
        for places, inputs in padded(rows, options.device, by_length):
            made.update(zip(places, model(**inputs).logits.cpu(), strict=True))
        return torch.stack([made[place] for place in range(len(rows))]).float()

    def ours(**more):
        return torch.stack(bl.evaluate(model, rows, keep="logits", progress=False, **more).column("logits")).float()

    contenders = {"batchloom": ours, "batchloom, check=False": lambda: ours(check=False)}
    expected, found = race("BERT-base's logits", rows, loop, contenders, options)
    gap = max(float((logits - expected).abs().max() / expected.abs().max()) for logits in found)
    harness.report("the largest difference from the loop", 100 * gap, "%", at_most=10)


def perplexity(model, options):
    rows = long_tailed(model, 2048, options)

    def loop(by_length):
        total = 0
        for _, inputs in padded(rows, options.device, by_length):
            labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
            total += model(**inputs, labels=labels, use_cache=False).loss * (labels[:, 1:] != -100).sum()
        return float(total) / sum(len(row["input_ids"]) - 1 for row in rows)

    def ours(**more):
        return bl.evaluate(model, rows, bl.Collator(objective=bl.CausalLM(), **more), progress=False).metrics["loss"]

    contenders = {"batchloom": ours, "batchloom, packed": lambda: ours(pack=True)}
    expected, found = race("A Llama's loss", rows, loop, contenders, options)
    gap = max(abs(loss / expected - 1) for loss in found)
    harness.report("the largest difference from the loop", 100 * gap, "%", at_most=0.1)


def generate(model, options):
    rows, new_tokens = long_tailed(model, 256, options), 2 if options.tiny else NEW_TOKENS

    def loop(by_length):
        made = {}
        for places, inputs in padded(rows, options.device, by_length, "left"):
            ids = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)
            made.update(zip(places, ids[:, -new_tokens:].tolist(), strict=True))
        return made

    def ours():
        return bl.evaluate(model, rows, step=bl.Generate(new_tokens), keep="sequences", progress=False)

    expected, (found,) = race(f"A Llama's next {new_tokens} tokens", rows, loop, {"batchloom": ours}, options)
    same = sum(int(row["sequences"][0]) == expected[place][0] for place, row in enumerate(found))
    # Random weights leave many near ties, which rounding turns either way.
    harness.report("rows whose first token is the loop's", 100 * same / len(rows), "%", at_least=75)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--tiny", action="store_true", help="tiny models and a few rows")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(arguments)
    if options.device.type == "cuda" and not torch.cuda.is_available():
        sys.exit(f"this needs a CUDA device, and torch {torch.__version__} finds none")
    name = torch.cuda.get_device_name(options.device) if options.device.type == "cuda" else options.device
    print(f"{name}, bfloat16, torch {torch.__version__}, transformers {tf.__version__}")
    with torch.no_grad():
        classify(options)
        model = build("llama", "ForCausalLM", options, **LLAMA)
        perplexity(model, options)
        generate(model, options)
    return harness.finish()


if __name__ == "__main__":
    sys.exit(main())
