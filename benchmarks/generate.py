"""Generation on GSM8K beside transformers' `generate` and `generate_batch`.

python -m benchmarks.generate [CASE ...]
"""

import json
import logging
import sys
from functools import partial

import torch
import transformers
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import batchloom as bl
from batchloom.running.executors.cpu_kernels import linear
from benchmarks import harness
from benchmarks.harness import distinct_prefixes, public_data, race, report
from benchmarks.peers import OWN_SHARE, own_share

MODEL, NEW_TOKENS, STOP = "HuggingFaceTB/SmolLM2-135M-Instruct", 96, "Question:"
SAMPLING = {"do_sample": True, "temperature": 0.7}
# For each case: its title, how many questions, how many samples of each, and the least gain.
CASES = {
    "examples": ("three fixed examples and a stop string", 32, 1, 1.6),
    "chats": ("chats with no examples", 48, 1, 1.1),
    "samples": ("eight samples a prompt", 8, 8, 1),
}
# A check costs a whole prompt, so its share is counted on a run of a more usual size than the peers have time for.
COUNTED_QUESTIONS = 400
OURS, PLAIN = "batchloom", "batchloom, with torch's own kernels"


def prompts_of(case, tokenizer, number=None):
    rows = list(map(json.loads, public_data("gsm8k/test.jsonl").read_text("utf-8").splitlines()))
    questions = [row["question"] for row in rows[: number or CASES[case][1]]]
    if case == "examples":
        examples = "".join(f"{STOP} {row['question']}\nAnswer: {row['answer']}\n\n" for row in rows[-3:])
        return tokenizer([f"{examples}{STOP} {question}\nAnswer:" for question in questions])["input_ids"]
    chats = [[{"role": "user", "content": question}] for question in questions]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]


def stock(model, tokenizer, prompts, size, /, **options):
    """The new tokens, with the padding that follows them. Rows are sorted by length."""
    order, made = sorted(range(len(prompts)), key=lambda row: -len(prompts[row])), {}
    for start in range(0, len(order), size):
        rows = order[start : start + size]
        inputs = tokenizer.pad({"input_ids": [prompts[row] for row in rows]}, padding_side="left", return_tensors="pt")
        new = model.generate(**inputs, max_new_tokens=NEW_TOKENS, **options)[:, inputs["input_ids"].shape[1] :]
        made.update(zip(rows, new.view(len(rows), -1, new.shape[1]).tolist(), strict=True))
    return [made[row] for row in range(len(prompts))]


def stock_continuous(model, prompts, ends, **options):
    config = transformers.GenerationConfig(
        max_new_tokens=NEW_TOKENS, eos_token_id=ends, pad_token_id=ends[0], **options
    )
    # The default of 8,192 tokens a pass is meant for a GPU: without flash attention, a pass costs their square.
    limits = transformers.ContinuousBatchingConfig(page_size=32, num_blocks=1024, max_batch_tokens=256)
    made = model.generate_batch(prompts, config, limits)
    assert len(made) == len(prompts) * options.get("num_return_sequences", 1)
    assert all(own.generated_tokens for own in made.values())


class Products(TorchFunctionMode):
    """Notes the matrix products with the model's weights, to run them again alone."""

    def __init__(self):
        super().__init__()
        self._calls, self._inputs = [], {}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is functional.linear:
            self._calls.append((self._inputs.setdefault(args[0].shape, args[0]), args[1]))
        return func(*args, **(kwargs or {}))

    @torch.no_grad()
    def again(self):
        for inputs, weight in self._calls:
            linear(inputs, weight)


def beside_transformers(case, model, tokenizer):
    (title, _, samples, least), prompts = CASES[case], prompts_of(case, tokenizer)
    ends, theirs, ours = [tokenizer.eos_token_id], {}, {}
    if samples > 1:
        theirs, ours = SAMPLING | {"num_return_sequences": samples}, SAMPLING | {"samples": samples}
    stops = {}
    if case == "examples":
        # `generate_batch` has no stop strings, so it ends at the string's first token.
        stops, ours = {"stop_strings": STOP}, {"stop": STOP}
        ends += tokenizer(STOP)["input_ids"][:1]
    rows, step = [{"input_ids": ids} for ids in prompts], bl.Generate(NEW_TOKENS, **ours)

    def batchloom(kernels=True):
        with torch.backends.mkldnn.flags(enabled=kernels, allow_tf32=None):
            results = bl.evaluate(model, rows, bl.Collator(tokenizer), step=step, keep="sequences", progress=False)
        assert results.stats["batching"] == "continuous"
        return [[own.tolist() for own in (row if samples > 1 else [row])] for row in results.column("sequences")]

    def generate(size):
        return stock(model, tokenizer, prompts, size, **theirs, **stops, **({"tokenizer": tokenizer} if stops else {}))

    positions, embeddings = [], model.get_input_embeddings()
    with Products() as products, embeddings.register_forward_hook(lambda _, ids, __: positions.append(ids[0].numel())):
        batchloom(kernels=False)
    sizes = len(prompts) // 2, len(prompts)  # Smaller batches are slower.
    peers = {f"generate, sorted, {size} prompts a batch": partial(generate, size) for size in sizes}
    peers["generate_batch"] = partial(stock_continuous, model, prompts, ends, **theirs)
    contenders = {**peers, PLAIN: partial(batchloom, False), OURS: batchloom, "limit: the products": products.again}
    seconds, found = race(f"{len(prompts)} questions, {title}", contenders, rounds=1)
    if samples == 1:
        pairs = zip(found[OURS], found[next(iter(peers))], strict=True)
        same = sum(own == other[: len(own)] for (own,), (other,) in pairs)
        print(f"  {same} of {len(prompts)} rows have the tokens of generate")
        assert same >= len(prompts) - 1, "more rows differ than a near tie explains"
    best = min(map(seconds.get, peers))
    report(f"{title}, beside the quickest of transformers", best / seconds[OURS], at_least=least)
    report("of that, from batching", best / seconds[PLAIN])
    report("and from kernels", seconds[PLAIN] / seconds[OURS])
    report("our time over the limit's", seconds[OURS] / seconds["limit: the products"])
    report_positions(title, sum(positions), prompts, [own for row in found[PLAIN] for own in row])


def report_positions(title, positions, prompts, answers, at_most=None):
    needed = distinct_prefixes(prompts) + sum(len(own) - 1 for own in answers)
    report("new tokens an answer", sum(map(len, answers)) / len(answers), "")
    report(f"{title}, {positions:,} positions over those needed", positions / needed, at_most=at_most)


def overheads(model, tokenizer):
    prompts, positions, answers = prompts_of("examples", tokenizer, COUNTED_QUESTIONS), [], []
    rows, step = [{"input_ids": ids} for ids in prompts], bl.Generate(NEW_TOKENS, stop=STOP)

    def run():
        results = bl.evaluate(model, rows, bl.Collator(tokenizer), step=step, keep="sequences", progress=False)
        answers.extend(results.column("sequences"))

    print(f"\n{len(rows)} questions, {CASES['examples'][0]}")
    with model.get_input_embeddings().register_forward_hook(lambda _, ids, __: positions.append(ids[0].numel())):
        report("batchloom's own share of generating", 100 * own_share(model, run), "%", at_most=7, target=OWN_SHARE)
    report_positions("generating", sum(positions), prompts, answers, at_most=1.05)


NAMES = [*CASES, "overheads"]


def main(cases=NAMES):
    logging.getLogger("ContinuousBatchingLogger").setLevel(logging.ERROR)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    stock(model, tokenizer, prompts_of("chats", tokenizer)[:1], 1)  # Weights are mapped lazily.
    for case in cases:
        overheads(model, tokenizer) if case == "overheads" else beside_transformers(case, model, tokenizer)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(NAMES):
        sys.exit(f"there is no case {sorted(unknown)}; choose from {NAMES}")
    harness.start()
    main(sys.argv[1:] or NAMES)
    sys.exit(harness.finish())
