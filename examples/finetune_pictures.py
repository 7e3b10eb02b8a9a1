"""Fine-tune a vision-language model with LoRA on questions, some with a picture, and score its choices.

    python examples/finetune_pictures.py problems.jsonl

Each line has `question`, `choices`, `answer` (an index) and `image`: a path from the file's folder, or null.
Every fourth line is held out for the test. Needs peft and pillow.
"""

import argparse
import json
import tempfile
from pathlib import Path

import peft
import transformers

import batchloom as bl
from batchloom.hf import Trainer


def read(path, most_rows):
    """Each line as a chat to train on, and as a question to score. A picture stays a path until its batch is made."""
    chats, questions = [], []
    for problem in map(json.loads, path.read_text("utf-8").strip().split("\n")[:most_rows]):
        choices, label = problem["choices"], problem["answer"]
        row = {
            "prompt": [{"role": "user", "content": f"{problem['question']}\nOptions: {'; '.join(choices)}"}],
            "images": [path.parent / problem["image"]] if problem["image"] else [],
        }
        chats.append({**row, "completion": choices[label]})
        questions.append({**row, "choices": choices, "label": label})
    return chats, questions


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("problems", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a SmolVLM or Idefics3 model")
    parser.add_argument("--side", type=int, default=256, choices=[128, 256, 512], help="of a picture, in pixels")
    parser.add_argument("--rows", type=int, help="use only the first lines")
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args()

    transformers.set_seed(0)
    size = {"longest_edge": options.side}
    processor = transformers.AutoProcessor.from_pretrained(
        options.model, do_image_splitting=False, size=size, max_image_size=size, image_seq_len=(options.side // 64) ** 2
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(options.model, dtype="float32")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=r".*text_model.*_proj"))
    chats, questions = (bl.encode(rows, processor) for rows in read(options.problems, options.rows))
    train, test = [row for number, row in enumerate(chats) if number % 4], chats[::4]

    def right_answers():
        results = bl.evaluate(model, questions[::4], bl.Collator(processor, objective=bl.Choices()))
        return round(results.metrics["accuracy"] * len(test))

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, num_train_epochs=options.epochs, learning_rate=5e-4, save_strategy="no", report_to=[]
        )
        trainer = Trainer(
            model, arguments, bl.Collator(processor, objective=bl.CausalLM()), train, test, max_tokens=512
        )
        before = trainer.evaluate()["eval_loss"], right_answers()
        trainer.train()
        after = trainer.evaluate()["eval_loss"], right_answers()

    print(f"{sum(len(row['images']) for row in chats)} of {len(chats)} rows have a picture")
    print(f"test loss: {before[0]:.4f} -> {after[0]:.4f}")
    print(f"test right answers: {before[1]} -> {after[1]} of {len(test)}")


if __name__ == "__main__":
    main()
