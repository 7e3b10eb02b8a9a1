"""Fine-tune DistilBERT with `Trainer`, and evaluate it with hidden states and attentions on.

    python examples/finetune_classifier.py train.tsv dev.tsv

Each file has a header and two columns without quoting: `label`, which holds class ids, and the text.
"""

import argparse
import csv
import tempfile

import datasets
import transformers

import batchloom as bl
from batchloom.hf import Trainer  # In place of transformers.Trainer.


def read(path, tokenizer, most_rows):
    with open(path, encoding="utf-8-sig", newline="") as file:  # noqa: PTH123
        lines = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))[:most_rows]
    if not lines or len(lines[0]) != 2 or "label" not in lines[0]:
        raise SystemExit(f"{path}: expected a header with 'label' and one column of text, and then rows.")
    (column,) = set(lines[0]) - {"label"}
    texts = [line[column] for line in lines]
    labels = [int(line["label"]) for line in lines]
    return datasets.Dataset.from_dict({**tokenizer(texts, truncation=True), "label": labels, "text": texts})


def compute_metrics(prediction):
    logits, _hidden_states, _attentions = prediction.predictions  # The stock trainer's padded arrays.
    return {"accuracy": (logits.argmax(-1) == prediction.label_ids).mean()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("dev")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--rows", type=int, help="use only the first rows of each file")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=512)
    options = parser.parse_args()

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    train, dev = (read(path, tokenizer, options.rows) for path in (options.train, options.dev))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.model,
        num_labels=max(*train["label"], *dev["label"]) + 1,
        attn_implementation="eager",
        output_hidden_states=True,
        output_attentions=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=options.epochs,
            learning_rate=5e-5,
            eval_accumulation_steps=4,
            logging_steps=25,
            save_strategy="no",
            report_to=[],
        )
        trainer = Trainer(
            model,
            arguments,
            bl.Collator(tokenizer),
            train_dataset=train,
            eval_dataset=dev,
            compute_metrics=compute_metrics,
            max_tokens=options.max_tokens,
        )
        before = trainer.evaluate()
        trainer.train()
        after = trainer.evaluate()

    print(f"loss: {before['eval_loss']:.4f} -> {after['eval_loss']:.4f}")
    print(f"accuracy: {before['eval_accuracy']:.4f} -> {after['eval_accuracy']:.4f}")
    row = trainer.results[0]  # The same values without padding, beside the columns that the model did not get.
    shapes = [tuple(row[name][-1].shape) for name in ("hidden_states", "attentions")]
    print(f"row 0, {row['text'].strip()!r}: hidden states {shapes[0]}, attentions {shapes[1]}")


if __name__ == "__main__":
    main()
