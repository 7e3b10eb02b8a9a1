"""Sentence embeddings from texts, tokenising included, beside sentence-transformers' `encode`."""

import torch
from sentence_transformers import SentenceTransformer

import batchloom as bl
from benchmarks.harness import quickest, race, report
from benchmarks.peers import LIMIT, OURS, real_tokens_alone
from benchmarks.predict import prompts, sst2

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def compare(title, peer, texts):
    model, tokenizer = peer[0].auto_model, peer.tokenizer

    def pooled(model, batch):
        states = model(**batch).last_hidden_state
        return torch.nn.functional.normalize((states * batch["attention_mask"][..., None]).sum(1))

    def token_ids():
        return tokenizer(texts, truncation=True, max_length=peer.max_seq_length)["input_ids"]

    def ours():
        rows = [{"input_ids": ids} for ids in token_ids()]
        results = bl.evaluate(model, rows, bl.Collator(tokenizer), step=pooled, keep="output", progress=False)
        return results.padded("output")

    size = quickest((8, 16, 32, 64, 128), lambda size: peer.encode(texts, batch_size=size))
    peers = {
        "encode": lambda: peer.encode(texts),
        f"encode, batches of {size}": lambda: peer.encode(texts, batch_size=size),
    }
    contenders = {**peers, OURS: ours, LIMIT: real_tokens_alone(model, token_ids())}
    seconds, found = race(f"Embedding {title}", contenders, rounds=3)
    torch.testing.assert_close(found[OURS], torch.from_numpy(found["encode"]), rtol=0, atol=1e-4)
    report(f"embedding {title}, beside the defaults", seconds["encode"] / seconds[OURS])
    report(f"embedding {title}, beside the best", min(map(seconds.get, peers)) / seconds[OURS], at_least=0.95)
    report("our time over the limit's", seconds[OURS] / seconds[LIMIT])


def main():
    peer = SentenceTransformer(MODEL, device="cpu")
    for title, (texts, _) in (("SST-2", sst2()), ("AlpacaEval prompts", prompts())):
        compare(title, peer, texts)
