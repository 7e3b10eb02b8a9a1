"""Fine-tune a chat model with LoRA, on the assistant's turns only, with each common prefix computed once.

    python examples/finetune_chat.py chats.jsonl

Each line has `messages`, or a `question` and an `answer` as in GSM8K. The last tenth is held out.
"""

import argparse
import json
import tempfile
from pathlib import Path

import peft
import transformers

import batchloom as bl
from batchloom.hf import Trainer


def chat_of(line):
    row = json.loads(line)
    if "messages" in row:
        return row
    return {"messages": [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("chats", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, help="use only the first chats")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=512)
    options = parser.parse_args()

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    with options.chats.open(encoding="utf-8-sig") as lines:
        rows = bl.encode([chat_of(line) for line in lines if line.strip()][: options.rows], tokenizer)
    train, dev = rows[: len(rows) * 9 // 10], rows[len(rows) * 9 // 10 :]

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, num_train_epochs=options.epochs, learning_rate=1e-3, save_strategy="no", report_to=[]
        )
        collator = bl.Collator(tokenizer, pack=True, share=True)
        trainer = Trainer(model, arguments, collator, train, dev, max_tokens=options.max_tokens)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]

    losses = [float(row["loss"]) for row in trainer.results]
    hardest = dev[losses.index(max(losses))]["messages"]
    print(f"loss: {before:.4f} -> {after:.4f}")
    print(f"the hardest held-out chat, at {max(losses):.4f}: {hardest[0]['content'][:60]!r}")


if __name__ == "__main__":
    main()
