"""A vision-language model's loss on ScienceQA, from files and text, beside the stock processor and `Trainer`."""

import functools
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers
from PIL import Image

import batchloom as bl
from benchmarks.harness import peak_growth, public_data, race, report, return_freed_blocks, trainer
from benchmarks.peers import DEFAULT, OURS, OWN_SHARE, own_share

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIDE = 256
# The checks cost a few rows however long the run is, so our share is also counted on this many copies of the file.
COUNTED_COPIES = 5


def load_processor():
    """One tile a picture, of half the usual side. Each of the usual 17 takes two cores over two seconds."""
    size = {"longest_edge": SIDE}
    options = {"do_image_splitting": False, "size": size, "max_image_size": size, "image_seq_len": (SIDE // 64) ** 2}
    return transformers.AutoProcessor.from_pretrained(MODEL, **options)


def chats():
    file, rows = public_data("scienceqa/problems.jsonl"), []
    for problem in map(json.loads, file.read_text("utf-8").strip().split("\n")):
        images = [str(file.parent / problem["image"])] if problem["image"] else []
        question = {"type": "text", "text": f"{problem['question']}\nOptions: {'; '.join(problem['choices'])}"}
        answer = {"type": "text", "text": problem["choices"][problem["answer"]]}
        user = {"role": "user", "content": [*[{"type": "image"}] * len(images), question]}
        rows.append({"messages": [user, {"role": "assistant", "content": [answer]}], "images": images})
    return rows


def stock_collator(processor):
    """The processor on each batch, with labels on the answer and its end token."""
    tokenizer = processor.tokenizer

    def collate(rows):
        texts = [processor.apply_chat_template(row["messages"]) for row in rows]
        images = [[Image.open(path).convert("RGB") for path in row["images"]] for row in rows]
        batch = processor(text=texts, images=images if any(images) else None, padding=True, return_tensors="pt")
        batch["labels"] = torch.full_like(batch["input_ids"], -100)
        for number, (row, text) in enumerate(zip(rows, texts, strict=True)):
            prompt = processor.apply_chat_template(row["messages"][:1], add_generation_prompt=True)
            scored = batch["attention_mask"][number].nonzero()[-len(tokenizer.tokenize(text[len(prompt) :])) : -1, 0]
            batch["labels"][number, scored] = batch["input_ids"][number, scored]
        return batch

    return collate


def evaluate(model, processor, rows):
    collator = bl.Collator(processor, objective=bl.CausalLM())
    return bl.evaluate(model, bl.encode(rows, processor), collator, keep="loss", progress=False)


def speed(folder):
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype="float32")
    processor, rows, shares = load_processor(), chats(), []
    by_length = sorted(bl.encode(rows, processor), key=lambda row: -len(row["input_ids"]))

    def stock(rows):
        made = trainer(model, stock_collator(processor), folder, remove_unused_columns=False)
        return lambda: made.evaluate(rows)["eval_loss"]

    def ours():
        found = []
        shares.append(own_share(model, lambda: found.append(evaluate(model, processor, rows)), processor))
        return found[0]

    peers = {DEFAULT: stock(rows), "Trainer, rows sorted": stock(by_length)}
    title = f"SmolVLM-256M on {len(rows)} ScienceQA questions, {sum(len(row['images']) for row in rows)} with a picture"
    seconds, found = race(title, {**peers, OURS: ours}, rounds=1)
    # The stock trainer's loss is the mean of its batches' means.
    weights = (stock_collator(processor)(rows)["labels"] != -100).sum(1).view(-1, 8)
    means = (found[OURS].padded("loss").view(-1, 8) * weights).sum(1) / weights.sum(1)
    torch.testing.assert_close(float(means.mean()), found[DEFAULT], rtol=1e-3, atol=0)
    report("pictures, beside the defaults", seconds[DEFAULT] / seconds[OURS], at_least=1.1)
    report("pictures, beside the best Trainer", min(map(seconds.get, peers)) / seconds[OURS], at_least=0.8)
    report("pictures: our share", 100 * shares[0], "%", at_most=8, target=OWN_SHARE)
    share = own_share(model, lambda: evaluate(model, processor, rows * COUNTED_COPIES), processor)
    report(
        f"pictures: our share on {COUNTED_COPIES * len(rows)} questions", 100 * share, "%", at_most=4, target=OWN_SHARE
    )


def small_model_on(copies, returns_memory):
    """Beside a large model's memory, that of the pictures would not show."""
    config = transformers.AutoConfig.from_pretrained(MODEL)
    for part in (config.text_config, config.vision_config):
        part.update({"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1})
    config.text_config.update({"num_key_value_heads": 1, "head_dim": 16})
    model, processor = transformers.AutoModelForImageTextToText.from_config(config, dtype="float32"), load_processor()
    rows = [row for row in chats() if row["images"]][:60] * copies
    torch.set_num_threads(1)
    if returns_memory:
        return_freed_blocks(2**18)
    return lambda: evaluate(model, processor, rows)


def memory():
    with ThreadPoolExecutor(2) as pool:
        for returns_memory, most in ((False, 2.25), (True, 1.45)):
            growth = functools.partial(peak_growth, small_model_on)
            many, some, few = pool.map(growth, (100, 10, 1), [returns_memory] * 3)
            how = ", if the allocator returns freed blocks" * returns_memory
            print(f"\nA one-layer model's process grows by {few:,.0f}, {some:,.0f} and {many:,.0f} MiB{how}")
            report(f"memory on 600 pictures over 60{how}", some / few, at_most=most, target=1.2)
            report(f"memory on 6,000 pictures over 600{how}", many / some, at_most=most, target=1.2)


def main():
    with tempfile.TemporaryDirectory() as folder:
        speed(folder)
    memory()
