import os
import warnings

import lightning
import pytest
import torch
import torchmetrics
import transformers as tf
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.warnings import PossibleUserWarning

import batchloom as bl
from batchloom.lightning import DataModule, Evaluation
from tests.distributed.ranks import on_ranks
from tests.hosts.trainers import after_one_step, loss_alone, skip_unless_packs, weights, without_dropout
from tests.other_collators import each_alone, graphs
from tests.support import (
    a_class,
    alone,
    assert_close,
    family_rows,
    leaking_late,
    random_lengths,
    tags,
    tiny,
    token_rows,
    wide_rows_last,
    word_tokenizer,
)

TOKENIZER = word_tokenizer()
ROWS = token_rows(random_lengths(23), label=a_class)
TAGGED = token_rows(random_lengths(23), labels=tags)


class Module(lightning.LightningModule):
    def __init__(self, head="ForSequenceClassification", family="bert"):
        super().__init__()
        self.model = without_dropout(tiny(family, head, num_labels=3)).train()
        self.own_count = torchmetrics.SumMetric()
        self.seen = []

    def training_step(self, batch):
        self.seen.append(batch)
        return self.model(**batch).loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.own_count.update(len(batch["input_ids"]))
        self.log("own_rows", float(len(batch["input_ids"])), reduce_fx="sum", batch_size=1, sync_dist=True)
        return self.model(**batch)

    test_step = validation_step

    def predict_step(self, batch):
        return {"logits": self.model(**batch).logits}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def trainer(*callbacks, **options):
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    return lightning.Trainer(callbacks=list(callbacks), enable_checkpointing=saves, **quiet | options)


def logits_alone(rows):
    return torch.cat([alone(Module().model.eval(), row).logits for row in rows])


@pytest.mark.parametrize("collator", [bl.Collator(), tf.DataCollatorForTokenClassification(TOKENIZER)], ids=type)
@pytest.mark.parametrize("sizes", [{"max_tokens": 50}, {"batch_size": 4}])
def test_validation_metrics_are_exact_and_the_modules_own_are_untouched(collator, sizes):
    module = Module("ForTokenClassification")
    evaluation = Evaluation({"accuracy": torchmetrics.Accuracy("multiclass", num_classes=3)}, keep="logits")
    (logged,) = trainer(evaluation).validate(module, DataModule(val=TAGGED, collator=collator, **sizes), verbose=False)

    logits = [alone(module.model.eval(), row).logits[0] for row in TAGGED]
    labels = torch.tensor([label for row in TAGGED for label in row["labels"]])
    assert logged["val_loss"] == pytest.approx(loss_alone(module.model, TAGGED), rel=1e-6)
    assert logged["val_accuracy"] == pytest.approx((torch.cat(logits).argmax(-1) == labels)[labels >= 0].float().mean())
    for found, expected in zip(evaluation.results, logits, strict=True):
        assert_close(found["logits"], expected)
    assert logged["own_rows"] == module.own_count.compute() == 23


def test_several_sets_are_logged_by_name():
    evaluation, module = Evaluation(), Module()
    data = DataModule(test={"short": ROWS[:4], "all": ROWS}, max_tokens=50)
    logged = trainer(evaluation).test(module, data, verbose=False)[0]
    assert logged["test_short_loss"] == pytest.approx(loss_alone(module.model, ROWS[:4]), rel=1e-6)
    assert evaluation.results["all"].metrics["loss"] == pytest.approx(loss_alone(module.model, ROWS), rel=1e-6)


def test_predictions_are_in_order_in_memory_on_disk_and_as_lightning_returns_them(tmp_path):
    rows = [{"input_ids": row["input_ids"], "name": f"r{n}"} for n, row in enumerate(ROWS)]
    data, evaluation = DataModule(predict=rows, max_tokens=50), Evaluation(keep=["logits", "name"], out=tmp_path)
    trainer(evaluation).predict(Module(), data, return_predictions=False)
    for results in (evaluation.results, bl.Results.open(tmp_path)):
        assert_close(results.padded("logits"), logits_alone(ROWS))
        assert list(results.column("name")) == [row["name"] for row in rows]
    with pytest.raises(bl.BatchError, match="overwrite=True"):
        trainer(evaluation).predict(Module(), data)

    evaluation = Evaluation()
    returned = trainer(evaluation).predict(Module(), data)
    assert_close(torch.cat([outputs["logits"] for outputs in returned]), logits_alone(ROWS))
    assert_close(evaluation.results.padded("logits"), logits_alone(ROWS))


def test_a_plain_loader_and_some_of_the_batches():
    evaluation, module = Evaluation(keep="logits"), Module()
    trainer(evaluation).validate(module, torch.utils.data.DataLoader(ROWS, 5, collate_fn=bl.Collator()), verbose=False)
    assert_close(evaluation.results.padded("logits"), logits_alone(ROWS))
    trainer(evaluation, limit_val_batches=2).validate(module, DataModule(val=ROWS, batch_size=3), verbose=False)
    assert_close(evaluation.results.padded("logits"), logits_alone([ROWS[row] for row in evaluation.results.row_ids]))
    assert len(evaluation.results) == 6


def test_a_bare_loss_is_exact():
    class Bare(Module):
        def validation_step(self, batch):
            return self.model(**batch).loss

    module, data = Bare("ForTokenClassification"), DataModule(val=TAGGED, collator=bl.Collator(), batch_size=4)
    (logged,) = trainer(Evaluation()).validate(module, data, verbose=False)
    assert logged["val_loss"] == pytest.approx(loss_alone(module.model, TAGGED), rel=1e-6)


def test_left_padding_is_exact_one_row_at_a_time():
    module = Module("ForTokenClassification")
    data = DataModule(val=TAGGED, collator=bl.Collator(padding_side="left"), batch_size=4)
    with pytest.warns(bl.BatchWarning, match="one at a time"):
        (logged,) = trainer(Evaluation()).validate(module, data, verbose=False)
    assert logged["val_loss"] == pytest.approx(loss_alone(module.model, TAGGED), rel=1e-6)


def test_a_step_that_returns_nothing_is_told_what_to_return():
    class Silent(Module):
        def validation_step(self, batch):
            pass

    with pytest.raises(bl.BatchError, match="Return the model's outputs"):
        trainer(Evaluation()).validate(Silent(), DataModule(val=ROWS, batch_size=4))


def test_half_precision_casts_inputs_but_no_ids_or_labels():
    class Regressor(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear, self.seen = torch.nn.Linear(1, 1), []

        def on_before_batch_transfer(self, batch, dataloader_idx):
            self.seen.append(batch)
            return batch

        def validation_step(self, batch):
            return {"logits": self.linear(batch["x"])}

    module, rows = Regressor(), [{"input_ids": [70001], "x": [0.1], "label": 1234.56, "name": "a"}]
    trainer(precision="bf16-true").validate(module, DataModule(val=rows, batch_size=1), verbose=False)
    (batch,) = module.seen
    assert (batch["x"].dtype, batch["input_ids"].tolist(), batch.meta["name"]) == (torch.bfloat16, [[70001]], ["a"])
    assert batch["labels"].item() == pytest.approx(1234.56, rel=1e-7)


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
def test_evaluation_in_half_precision(precision):
    expected = loss_alone(Module().model, ROWS)
    (logged,) = trainer(Evaluation(), precision=precision).validate(Module(), DataModule(val=ROWS, batch_size=6))
    assert logged["val_loss"] == pytest.approx(expected, rel=0.05)


class Stream:
    def __init__(self, rows=None):
        self.rows = rows or token_rows(range(4, 20))

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("rows", [list(Stream()), Stream()], ids=["list", "stream"])
def test_resuming_gives_the_same_weights(tmp_path, rows):
    def fit(resume, *callbacks):
        module = Module("ForMaskedLM")
        data = DataModule(rows, collator=bl.Collator(TOKENIZER, objective=bl.MaskedLM(0.6, seed=0)), max_tokens=48)
        trainer(*callbacks, max_epochs=3, limit_val_batches=0).fit(module, data, ckpt_path=resume)
        return module

    by_step = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    unbroken = fit(None, by_step, ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    steps, order = len(unbroken.seen) // 3, [batch.row_ids for batch in unbroken.seen]
    assert sorted(row for ids in order[steps : 2 * steps] for row in ids) == list(range(16))
    assert order[:steps] != order[steps : 2 * steps]
    for name in ("step=2", f"step={steps + 2}", f"step={steps}", "epoch=0"):
        assert torch.equal(weights(fit(tmp_path / f"{name}.ckpt")), weights(unbroken)), name


def test_early_stopping_reads_a_masked_loss_that_repeats(tmp_path):
    class Frozen(Module):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

        def on_validation_end(self):
            losses.append(float(self.trainer.callback_metrics["val_loss"]))

    (tmp_path / "text").write_text("the cat sat\non the mat and the hat\n" * 8)
    data, losses = (
        DataModule.from_text(TOKENIZER, tmp_path / "text", tmp_path / "text", max_length=20, max_tokens=60),
        [],
    )
    module, evaluation = Frozen("ForMaskedLM"), Evaluation()
    trainer(evaluation, EarlyStopping("val_loss", patience=2), max_epochs=9).fit(module, data)
    assert losses[1:] == [losses[1]] * 3
    data.collator.set_epoch(0)
    assert evaluation.results.metrics["loss"] == pytest.approx(
        bl.evaluate(module.model, data.data["val"], data.collator).metrics["loss"], rel=1e-6
    )


def ids_of(data):
    return data.data["train"]["input_ids"].to_pylist()


def test_text_line_by_line_and_in_blocks(tmp_path):
    (tmp_path / "a").write_bytes(b"\xef\xbb\xbfab c\r\n\r\n  \r\ndefghij\r\n")
    (tmp_path / "b").write_text("k")
    files, ids = [tmp_path / "a", tmp_path / "b"], TOKENIZER("ab c defghij k", add_special_tokens=False)["input_ids"]
    blocks = DataModule.from_text(TOKENIZER, files, max_length=6, batch_size=2)
    assert ids_of(blocks) == [[1, *ids[start : start + 4], 2] for start in (0, 4, 8)]
    with pytest.warns(bl.BatchWarning, match="split 1 line"):
        lines = DataModule.from_text(TOKENIZER, files, line_by_line=True, max_length=6, batch_size=2)
    assert ids_of(lines) == [[1, *ids[start:stop], 2] for start, stop in ((0, 3), (3, 7), (7, 10), (10, 11))]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\ncaf\xe9", "line 2: expected UTF-8"),
        ("a".encode("utf-16-le"), "line 1"),
        (b"\n \n", "no text"),
        (None, "cannot be read"),
    ],
)
def test_bad_text_files(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a").write_bytes(content)
    with pytest.raises(bl.BatchError, match=message):
        DataModule.from_text(TOKENIZER, tmp_path / "a", batch_size=2)


def _under_ddp(rank, count, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    data = DataModule(ROWS[:count], ROWS[:count], predict=ROWS[:count], max_tokens=40)
    evaluation, module = Evaluation(keep="logits", out=folder), Module()
    ddp = trainer(evaluation, devices=2, strategy="ddp", max_epochs=1, plugins=[LightningEnvironment()])
    ddp.predict(module, data, return_predictions=False)
    predicted = evaluation.results.padded("logits")
    ddp.fit(module, data)
    trained = [row for batch in module.seen for row in batch.row_ids]
    return predicted, trained, float(ddp.callback_metrics["val_loss"]), module.model.state_dict()


@pytest.mark.parametrize("count", [1, 23])
def test_under_ddp_every_row_counts_once(tmp_path, count):
    first, second = on_ranks(2, _under_ddp, count, tmp_path)
    assert sorted(first[1] + second[1]) == list(range(count))
    assert_close(bl.Results.open(tmp_path).padded("logits"), logits_alone(ROWS[:count]))
    for predicted, _, loss, state in (first, second):
        model = Module().model
        model.load_state_dict(state)
        assert_close(predicted, logits_alone(ROWS[:count]))
        assert loss == pytest.approx(loss_alone(model, ROWS[:count]), rel=1e-6)


def test_the_stock_masking_collator_gives_the_same_validation_masks_every_time():
    data = DataModule(
        val=token_rows(range(4, 20)), collator=tf.DataCollatorForLanguageModeling(TOKENIZER), batch_size=4
    )
    module = Module("ForMaskedLM")
    first, second = (trainer(Evaluation()).validate(module, data, verbose=False)[0]["val_loss"] for _ in range(2))
    assert first == second


def test_a_decoders_classifier_gets_its_own_pad_id():
    module, data = Module(family="gpt2"), DataModule(val=ROWS, collator=bl.Collator(pad_id=3), batch_size=4)
    (logged,) = trainer(Evaluation()).validate(module, data, verbose=False)
    assert logged["val_loss"] == pytest.approx(loss_alone(module.model, ROWS), rel=1e-6)


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForTokenClassification"])
def test_a_lone_last_row_loses_its_left_padding_too(head):
    module, evaluation = Module(head), Evaluation(keep="logits")
    rows = (ROWS if head == "ForSequenceClassification" else TAGGED)[:5]
    data = DataModule(val=rows, collator=bl.Collator(padding_side="left", multiple_of=8), batch_size=2)
    with pytest.warns(bl.BatchWarning, match="one at a time"):
        trainer(evaluation).validate(module, data, verbose=False)
    assert_close(evaluation.results.column("logits"), [alone(module.model.eval(), row).logits[0] for row in rows])


@pytest.mark.parametrize("nested", [False, True])
def test_packs_are_refused_if_any_model_in_the_module_would_see_across_them(nested):
    module, other = Module("ForCausalLM", "llama"), tiny("bert", "ForMaskedLM")
    module.other = torch.nn.ModuleDict({"bert": other}) if nested else other
    data = DataModule(token_rows([4, 6, 5]), collator=bl.Collator(pack=True), max_tokens=20)
    with pytest.raises(bl.BatchError, match="pack=True cannot be used"):
        trainer(max_epochs=1, limit_val_batches=0).fit(module, data)


class LeakingLate(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.unused = torch.nn.Linear(1, 1)

    def predict_step(self, batch):
        return leaking_late(None, batch)


def _predict_with_a_late_leak(rank, devices, out, form):
    os.environ.update({"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"} if devices > 1 else {})
    evaluation, ddp = Evaluation(out=out), {"strategy": "ddp", "plugins": [LightningEnvironment()]}
    with pytest.warns(bl.BatchWarning, match="batching changes"):
        made = trainer(evaluation, devices=devices, **(ddp if devices > 1 else {}))
        made.predict(LeakingLate(), DataModule(predict=form(wide_rows_last(200)), batch_size=20))
    return evaluation.results.padded("logits")[:, 0].tolist()


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(("stores", "form"), [(False, list), (True, list), (False, Stream)])
def test_a_late_failure_redoes_the_earlier_batches(devices, stores, form, tmp_path):
    out = tmp_path if stores else None
    found = (
        on_ranks(2, _predict_with_a_late_leak, 2, out, form)
        if devices > 1
        else [_predict_with_a_late_leak(0, 1, out, form)]
    )
    assert found == [[len(row["input_ids"]) for row in wide_rows_last(200)]] * devices


@pytest.mark.parametrize("workers", [0, 1])
def test_another_collator_is_called_again_and_its_batch_passes_the_modules_hooks(workers):
    class Graphs(lightning.LightningModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            batch["x"] = batch["x"] * 2
            return batch

        def validation_step(self, batch):
            return model(**batch)

    (model, rows, collator), evaluation = graphs(), Evaluation(keep=["logits", "nodes"])
    data = DataModule(val=rows, collator=collator, batch_size=3, num_workers=workers)
    with pytest.warns(bl.BatchWarning, match="one at a time"):
        trainer(evaluation).validate(Graphs(), data, verbose=False)
    expected = each_alone(model, [{**row, "x": row["x"] * 2} for row in rows], collator)
    assert_close(evaluation.results.column("nodes"), [outputs["nodes"] for outputs in expected])


def test_training_on_shared_batches_validates_by_row():
    class Sharing(Module):
        def training_step(self, batch):
            return -bl.log_probs(self.model, batch).sum() / (batch["labels"][:, 1:] != -100).sum()

    rows, module, evaluation = family_rows(9), Sharing("ForCausalLM", "llama"), Evaluation()
    skip_unless_packs(module.model)
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.1)
    data = DataModule(rows, rows, collator=bl.Collator(pack=True, share=True), max_tokens=512)
    trainer(evaluation, max_epochs=1).fit(module, data)
    labelled = [{**row, "labels": row["input_ids"]} for row in rows]
    assert_close(weights(module), after_one_step(tiny("llama", "ForCausalLM"), labelled, 1))
    assert evaluation.results.metrics["loss"] == pytest.approx(loss_alone(module.model, labelled, 1), rel=1e-5)
