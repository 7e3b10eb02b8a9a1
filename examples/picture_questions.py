"""Answer questions, some with a picture: flan-t5-small reads projected DINOv2 patch features before the text.

    python examples/picture_questions.py problems.jsonl

Each line has `id`, `question`, `choices`, `answer` (an index) and `image`: a path from the file's folder, or null.
Every fourth line is held out for the test. Needs pillow.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from torch import nn

import batchloom as bl
from batchloom.hf import Seq2SeqTrainer

SIDE, FEATURES = 16, 384  # DINOv2-small gives 16 x 16 patches for 224 x 224 pixels.
MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


@torch.no_grad()
def patch_features(encoder, path):
    picture = Image.open(path).convert("RGBA")
    picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
    pixels = (torch.from_numpy(np.array(picture.resize((224, 224)))) / 255 - MEAN) / DEVIATION
    return encoder(pixels.permute(2, 0, 1)[None]).last_hidden_state[0, 1:]


def read(path, tokenizer, most_rows):
    encoder, rows = transformers.AutoModel.from_pretrained("facebook/dinov2-small"), []
    for problem in map(json.loads, path.read_text("utf-8").strip().split("\n")[:most_rows]):
        prompt = f"Question: {problem['question']}\nOptions: {'; '.join(problem['choices'])}\nAnswer:"
        answer = problem["choices"][problem["answer"]]
        rows.append(
            {
                **tokenizer(prompt),
                "labels": tokenizer(answer)["input_ids"],
                "image": patch_features(encoder, path.parent / problem["image"]) if problem["image"] else None,
                "id": problem["id"],
                "answer": answer,
            }
        )
    return rows


class Reader(nn.Module):
    main_input_name = "input_ids"

    def __init__(self, name):
        super().__init__()
        self.t5 = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
        self.config, self.generation_config = self.t5.config, self.t5.generation_config
        self.project = nn.Linear(FEATURES, self.config.d_model)

    def inputs(self, input_ids, attention_mask, image, image_mask):
        """Sixteen pooled patches go before the text. A row without a picture has them masked."""
        grid = image.unflatten(1, (SIDE, SIDE)).permute(0, 3, 1, 2)
        patches = self.project(nn.functional.adaptive_avg_pool2d(grid, 4).flatten(2).transpose(1, 2))
        return {
            "inputs_embeds": torch.cat([patches, self.t5.get_input_embeddings()(input_ids)], 1),
            "attention_mask": torch.cat([image_mask[:, None].expand(patches.shape[:2]), attention_mask], 1),
        }

    def forward(self, input_ids, attention_mask, image, image_mask, labels=None):
        outputs = self.t5(**self.inputs(input_ids, attention_mask, image, image_mask), labels=labels)
        return {"loss": outputs.loss, "logits": outputs.logits}

    def generate(self, input_ids, attention_mask, image, image_mask, **options):
        return self.t5.generate(**self.inputs(input_ids, attention_mask, image, image_mask), **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("problems", type=Path)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--rows", type=int, help="use only the first lines")
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    rows = read(options.problems, tokenizer, options.rows)
    train, test = [row for number, row in enumerate(rows) if number % 4], rows[::4]
    image = bl.Field(shape=(SIDE * SIDE, FEATURES), optional=True, mask="image_mask")

    def compute_metrics(prediction):
        texts = tokenizer.batch_decode(prediction.predictions, skip_special_tokens=True)  # No -100 to take out.
        answers = prediction.results.column("answer")  # A column that the model never saw.
        return {"right": sum(a.strip().casefold() == b.casefold() for a, b in zip(texts, answers, strict=True))}

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.Seq2SeqTrainingArguments(
            folder,
            num_train_epochs=options.epochs,
            learning_rate=1e-4,
            predict_with_generate=True,
            generation_max_length=48,
            logging_strategy="epoch",
            save_strategy="no",
            report_to=[],
        )
        trainer = Seq2SeqTrainer(
            Reader(options.model),
            arguments,
            bl.Collator(tokenizer, fields={"image": image}, objective=bl.Seq2Seq()),
            train_dataset=train,
            compute_metrics=compute_metrics,
            max_tokens=512,
        )
        before = trainer.evaluate({"train": train, "test": test})
        trainer.train()
        after = trainer.evaluate({"train": train, "test": test})

        print(f"{sum(row['image'] is not None for row in rows)} of {len(rows)} rows have a picture")
        for name, part in (("train", train), ("test", test)):
            loss, right = f"eval_{name}_loss", f"eval_{name}_right"
            print(f"{name} loss: {before[loss]:.4f} -> {after[loss]:.4f}")
            print(f"{name} right answers: {before[right]} -> {after[right]} of {len(part)}")

        # Features from another encoder have found their way into one row.
        broken = [*test[:2], {**test[2], "image": torch.zeros(145, 1024)}, *test[3:]]
        try:
            trainer.predict(broken)
        except bl.BatchError as error:
            print(f"with one wrong row: {error}")


if __name__ == "__main__":
    main()
