"""Direct preference optimisation in a plain loop, with each prompt computed once.

    python examples/dpo.py arc-easy-train.jsonl

Each line is a question in ARC's form. Its right choice is preferred to each wrong one. The reference model is the
model before training: its scores are stored in --reference, and a later run reads them from there.
"""

import argparse
import json
from pathlib import Path

import torch
import transformers

import batchloom as bl

BETA = 0.1


def pairs_of(question, end):
    prompt, choices = f"Question: {question['question']}\nAnswer:", question["choices"]
    wrong = [f" {text}{end}" for text in choices["text"]]
    right = wrong.pop(choices["label"].index(question["answerKey"]))
    return [{"prompt": prompt, "chosen": right, "rejected": text} for text in wrong]


def dpo_loss(scores, reference):
    chosen, rejected = (scores - reference).unbind(1)
    return -torch.nn.functional.logsigmoid(BETA * (chosen - rejected)).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--reference", type=Path, default="runs/dpo-reference")
    parser.add_argument("--rows", type=int, help="use only the first questions")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=384)
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32").to(device)
    with options.questions.open(encoding="utf-8-sig") as lines:
        questions = [json.loads(line) for line in lines if line.strip()][: options.rows]
    pairs = [pair for question in questions for pair in pairs_of(question, tokenizer.eos_token)]
    rows = bl.encode(pairs, tokenizer, separator="")

    collator = bl.Collator(tokenizer, objective=bl.Choices(), pack=True, share=True, model=model)
    reference = bl.evaluate(model, rows, collator, keep=["log_prob"], out=options.reference)
    loader = bl.loader(reference.join(rows, prefix="ref_"), collator, max_tokens=options.max_tokens, shuffle=True)

    optimizer, computed = torch.optim.AdamW(model.parameters(), 1e-5), 0
    for epoch in range(options.epochs):  # The model stays in eval mode, since DPO runs without dropout.
        loader.set_epoch(epoch)
        for batch in loader:
            batch = batch.to(device)
            dpo_loss(bl.log_probs(model, batch), batch["ref_log_prob"]).backward()
            optimizer.step()
            optimizer.zero_grad()
            computed += batch["input_ids"].numel()

    trained = bl.evaluate(model, rows, collator, keep=["log_prob"])
    before, after = (torch.stack([row["log_prob"] for row in results]) for results in (reference, trained))
    tokens = options.epochs * sum(len(ids) for row in rows for ids in row["input_ids"])
    print(f"{len(rows):,} pairs; {computed:,} of {tokens:,} tokens were computed")
    print(f"loss: {dpo_loss(before, before):.4f} -> {dpo_loss(after, before):.4f}")
    print(f"the right choice is the likelier: {reference.metrics['accuracy']:.4f} -> {trained.metrics['accuracy']:.4f}")


if __name__ == "__main__":
    main()
