"""Next-item recommendation from an event log, in a plain Accelerate loop: train on a window of time, test on the next.

    python examples/recommend.py ratings.csv
    torchrun --nproc-per-node 2 examples/recommend.py ratings.csv

The log is a CSV file with a column each for the user or visit, the item, and the time in seconds.
"""

import argparse
import csv
import math
import random
from collections import Counter, defaultdict
from itertools import pairwise

import torch
from accelerate import Accelerator
from torch import nn

import batchloom as bl

LONGEST, GAP_BUCKETS, WIDTH = 40, 32, 64


def read_events(options):
    """`(time, user, item)` in order of time. Items are numbered from 1, since 0 is padding."""
    with open(options.log, encoding="utf-8-sig", newline="") as file:  # noqa: PTH123
        reader, numbers = csv.DictReader(file), defaultdict(lambda: len(numbers) + 1)
        if missing := {options.user, options.item, options.time} - set(reader.fieldnames or ()):
            raise SystemExit(f"{options.log} has no column {sorted(missing)}. Set --user, --item and --time.")
        events = [(float(line[options.time]), line[options.user], numbers[line[options.item]]) for line in reader]
    random.Random(0).shuffle(events)  # Or the file's own order would give away which of two tied events comes next.
    return sorted(events, key=lambda event: event[0])[: options.events], len(numbers) + 1


def rows_of(events):
    """Runs of one user's events. Each position has an event's features, and the next item as its label."""
    by_user, rows = defaultdict(list), []
    for time, user, item in events:
        by_user[user].append((time, item))
    for user, own in by_user.items():
        times, items = map(list, zip(*own, strict=True))
        gaps = [0, *(min(int(math.log2(1 + now - before)) + 1, GAP_BUCKETS - 1) for before, now in pairwise(times))]
        clock = [[math.sin(angle), math.cos(angle)] for time in times for angle in [math.tau * time / 86400]]
        for start in range(0, len(items) - 1, LONGEST):
            run = slice(start, min(start + LONGEST, len(items) - 1))
            rows.append(
                {"user": user, "items": items[run], "gaps": gaps[run], "clock": clock[run], "labels": items[1:][run]}
            )
    return rows


class Recommender(nn.Module):
    def __init__(self, num_items):
        super().__init__()
        self.items, self.gaps = nn.Embedding(num_items, WIDTH), nn.Embedding(GAP_BUCKETS, WIDTH)
        self.places, self.clock = nn.Embedding(LONGEST, WIDTH), nn.Linear(2, WIDTH)
        for weight in (self.items.weight, self.gaps.weight, self.places.weight, self.clock.weight, self.clock.bias):
            nn.init.normal_(weight, std=0.02)
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.2, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.popularity = nn.Parameter(torch.zeros(num_items))

    def forward(self, items, gaps, clock):
        length = items.shape[1]
        states = self.items(items) + self.gaps(gaps) + self.clock(clock) + self.places.weight[:length]
        # Padding is on the right, so the causal mask hides it too.
        mask = nn.Transformer.generate_square_subsequent_mask(length, items.device)
        return nn.functional.linear(self.encoder(states, mask, is_causal=True), self.items.weight, self.popularity)


def losses_of(model, batch):
    logits = model(batch["items"], batch["gaps"], batch["clock"])
    losses = nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), reduction="none")
    return logits, losses.view_as(batch["labels"])


class Ranking:
    """NDCG and recall, from each position's top items."""

    def __init__(self):
        self.gain = self.hits = self.count = 0

    def update(self, top, targets):
        ranks = (top == targets[:, None]).nonzero()[:, 1]
        self.gain += float((1 / torch.log2(ranks.double() + 2)).sum())
        self.hits, self.count = self.hits + len(ranks), self.count + len(targets)

    def compute(self):
        return {"ndcg": self.gain / self.count, "recall": self.hits / self.count}


def test(model, rows, k):
    def step(model, batch):  # Only k items a position leave the step, never the scores of the whole catalogue.
        logits, losses = losses_of(model, batch)
        return {"top": logits.topk(k).indices, "losses": losses}

    def loss(outputs, batch):
        return outputs["losses"].sum(1), (batch["labels"] != -100).sum(1)

    options = {"step": step, "loss": loss, "predictions": "top", "max_tokens": 1024, "progress": False}
    return bl.evaluate(model, rows, bl.Collator(), metrics={"top": Ranking()}, **options).metrics


def most_popular(events, rows, k):
    top = torch.tensor([item for item, _ in Counter(item for _, _, item in events).most_common(k)])
    targets, ranking = torch.tensor([label for row in rows for label in row["labels"]]), Ranking()
    ranking.update(top.expand(len(targets), -1), targets)
    return ranking.compute()


def train(accelerator, model, optimizer, rows, epochs):
    ranks = accelerator.num_processes
    loader = bl.loader(rows, bl.Collator(), max_tokens=512 // ranks, shuffle=True, shard=True)  # Not for `prepare`.
    model.train()
    for epoch in range(epochs):
        loader.set_epoch(epoch)
        for batch in loader:
            batch = batch.to(accelerator.device)
            targets = accelerator.reduce((batch["labels"] != -100).sum(), "sum")
            accelerator.backward(losses_of(model, batch)[1].sum() * ranks / targets)
            optimizer.step()
            optimizer.zero_grad()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log")
    for name, column in (("user", "userId"), ("item", "movieId"), ("time", "timestamp")):
        parser.add_argument(f"--{name}", default=column, help=f"the column of the {name} (default: {column})")
    parser.add_argument("--windows", type=int, default=5, help="each has as many events")
    parser.add_argument("--epochs", type=int, default=6, help="on each window")
    parser.add_argument("--events", type=int, help="use only the earliest events")
    parser.add_argument("-k", type=int, default=10)
    options = parser.parse_args()

    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    torch.manual_seed(0)
    events, num_items = read_events(options)
    model = Recommender(num_items)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 2e-3, weight_decay=0.1))
    bounds = [len(events) * window // options.windows for window in range(options.windows + 1)]
    last_rows, k, wins = rows_of(events[bounds[-2] :]), options.k, 0
    before = test(model, last_rows, k)["loss"]
    accelerator.print("window", *(f"{title:>9}" for title in (f"NDCG@{k}", "popular", f"recall@{k}", "popular")))
    for window, (start, stop) in enumerate(pairwise(bounds[:-1]), 1):
        train(accelerator, model, optimizer, rows_of(events[start:stop]), options.epochs)
        rows = rows_of(events[stop : bounds[window + 1]])
        metrics = test(model, rows, k)
        # The baseline is the better of two: popular in the last window, and popular so far.
        baselines = [most_popular(seen, rows, k) for seen in (events[start:stop], events[:stop])]
        ours, popular = metrics["top"], max(baselines, key=lambda scores: scores["ndcg"])
        wins += ours["ndcg"] > popular["ndcg"]
        figures = (f"{scores[name]:9.4f}" for name in ("ndcg", "recall") for scores in (ours, popular))
        accelerator.print(f"{window + 1:6}", *figures)
    accelerator.print(f"loss: {before:.4f} -> {metrics['loss']:.4f}")
    accelerator.print(f"the model's NDCG beat the most popular items' in {wins} of {options.windows - 1} windows")
    accelerator.end_training()


if __name__ == "__main__":
    main()
