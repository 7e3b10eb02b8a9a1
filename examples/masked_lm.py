"""Train a small masked language model from scratch with Lightning, with a validation loss that repeats exactly.

    python examples/masked_lm.py corpus.txt

The last tenth of the lines is held out for validation.
"""

import argparse
import tempfile
from pathlib import Path

import lightning
import torch
import transformers

from batchloom.lightning import DataModule, Evaluation


class MaskedModel(lightning.LightningModule):
    def __init__(self, vocab_size):
        super().__init__()
        sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512}
        self.model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=vocab_size, **sizes))

    def training_step(self, batch):
        # A short batch may have no masked token, and the mean of nothing is NaN.
        return self.model(**batch).loss.nan_to_num()

    def validation_step(self, batch):
        return self.model(**batch)  # Evaluation recomputes each row's loss from the logits.

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokenizer", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--line-by-line", action="store_true", help="make each line a row, in place of blocks")
    parser.add_argument("--lines", type=int, help="use only the first lines")
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args()

    lightning.seed_everything(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.tokenizer)
    lines = options.text.read_bytes().splitlines(keepends=True)[: options.lines]
    with tempfile.TemporaryDirectory() as folder:
        train, val = Path(folder, "train.txt"), Path(folder, "val.txt")
        train.write_bytes(b"".join(lines[: len(lines) * 9 // 10]))
        val.write_bytes(b"".join(lines[len(lines) * 9 // 10 :]))
        data = DataModule.from_text(
            tokenizer, train, val, line_by_line=options.line_by_line, max_length=128, max_tokens=512
        )

    module, evaluation = MaskedModel(len(tokenizer)), Evaluation()
    trainer = lightning.Trainer(
        max_epochs=options.epochs, callbacks=[evaluation], devices=1, logger=False, enable_checkpointing=False
    )

    def validate():
        trainer.validate(module, data, verbose=False)
        return evaluation.results.metrics["loss"]

    before = validate()
    trainer.fit(module, data)
    after, again = evaluation.results.metrics["loss"], validate()
    data.max_tokens = 128
    row_by_row = validate()
    print(f"loss: {before:.4f} -> {after:.4f}")
    print(f"at the end of training: {after!r}\nvalidated again:        {again!r}")
    print(f"in batches a quarter the size: {row_by_row:.6f}")


if __name__ == "__main__":
    main()
