"""`batchloom.hf.Trainer` under DeepSpeed, FSDP and tensor parallelism, on two CPU ranks. torchrun runs this file."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import accelerate
import peft
import pytest
import torch
import transformers as tf

import batchloom as bl
from batchloom.hf import Seq2SeqTrainer, Trainer
from batchloom.running.executors import training_head
from tests.hosts.test_trainer_training import CASES
from tests.hosts.trainers import ONE_STEP, after_one_step, arguments, loss_alone, weights, without_dropout
from tests.support import assert_close, family_rows, tiny

pytestmark = pytest.mark.slow
make, ROWS, COLLATOR, SHIFT = CASES["causal"]
FAMILIES = [{**row, "labels": row["input_ids"]} for row in family_rows(9)]


def zero(stage):
    automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    optimization = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True}
    # Or a tiny model's weights would stay gathered.
    optimization |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    config = {"zero_optimization": optimization, "zero_allow_untested_optimizer": True, "gradient_clipping": 0}
    return {"deepspeed": config | dict.fromkeys(automatic, "auto")}


def fsdp(version):
    return {
        "fsdp": True,
        "fsdp_config": {
            "version": version,
            "state_dict_type": "FULL_STATE_DICT",
            "sync_module_states": False,
            "cpu_ram_efficient_loading": False,
        },
    }


SET_UPS = {"ZeRO-2": zero(2), "ZeRO-3": zero(3), "FSDP1": fsdp(1), "FSDP2": fsdp(2)}


def train_and_evaluate(set_up, folder):
    model = without_dropout(make())  # After the arguments, ZeRO-3 would draw its weights in another way.
    settings = {"use_cpu": False, "gradient_accumulation_steps": 64, **ONE_STEP, **SET_UPS[set_up]}
    options = arguments(folder, tf.Seq2SeqTrainingArguments, **settings)
    trainer = Seq2SeqTrainer(model, options, COLLATOR, train_dataset=ROWS, max_tokens=24, keep="loss")
    assert options.world_size == 2
    assert trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
    trainer.train()
    state = whole_state(trainer, set_up)
    if options.process_index == 0:
        torch.save(state, f"{folder}/trained.pt")
    found = {"one": trainer.evaluate(ROWS[:1])["eval_loss"], "all": trainer.evaluate(ROWS)["eval_loss"]}
    found["each"] = list(map(float, trainer.results.column("loss")))
    options.predict_with_generate = True
    found["new"] = [own.tolist() for own in trainer.predict(ROWS[:5], max_new_tokens=3).results.column("sequences")]
    options.predict_with_generate = False
    assert trainer.evaluate(ROWS)["eval_loss"] == pytest.approx(found["all"], rel=1e-5)
    if "FSDP" in set_up:
        untrained = Trainer(make(), arguments(folder, **settings), COLLATOR, max_tokens=24)
        found["untrained"] = untrained.evaluate(ROWS)["eval_loss"]
    Path(folder, f"{options.process_index}.json").write_text(json.dumps(found))


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, **_):
        return -bl.log_probs(model, inputs).sum() / (inputs["labels"][:, 1:] != -100).sum().clamp(min=1)


def with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False))


def starts():
    """Their heads take several tiles. The last does not use its setting, so `log_probs` makes a pass in vain."""
    tied, adapted = {"tie_word_embeddings": True}, {"logit_scale": 5.0}
    named = {"packed": tied, "shared": tied, "lora": adapted}
    return {name: tiny("llama", "ForCausalLM", vocab_size=1100, **options) for name, options in named.items()}


def whole_state(trainer, set_up):
    model = trainer.model_wrapped
    # accelerate would move FSDP1's weights to the CPU, which crashes torch if they are there already.
    return model.state_dict() if set_up == "FSDP1" else trainer.accelerator.get_state_dict(model)


def train_on_packs(set_up, folder):
    """The model is loaded after the arguments, so under ZeRO-3 it is sharded from the start."""
    for name in ("packed", "lora", "shared"):
        settings = {"use_cpu": False, "gradient_accumulation_steps": 64, **ONE_STEP, **SET_UPS[set_up], "max_steps": 2}
        options, collator = arguments(folder, **copy.deepcopy(settings)), bl.Collator(pack=True, share=name != "packed")
        model = tf.AutoModelForCausalLM.from_pretrained(f"{folder}/{name}")
        kind, model = (OwnLoss, with_lora(model)) if name == "lora" else (Trainer, model)
        trainer = kind(model, options, collator, train_dataset=FAMILIES, max_tokens=40)
        if (name, set_up) == ("shared", "FSDP1"):
            with pytest.raises(bl.BatchError, match=r"FSDP1\. Leave out share=True"):
                trainer.train()
            return
        with mock.patch.object(training_head, "tile_for", return_value=(32, 512)):  # Ranks differ in their tiles.
            trainer.train()
        state = whole_state(trainer, set_up)
        if options.process_index == 0:
            torch.save(state, f"{folder}/{name}.pt")
        if name != "lora":
            Path(folder, f"{name}{options.process_index}").write_text(str(trainer.evaluate(FAMILIES)["eval_loss"]))


def train_in_a_plain_loop(set_up, folder):
    import deepspeed

    model, sizes = starts()["lora"], {"train_batch_size": 4, "train_micro_batch_size_per_gpu": 1}
    config = SET_UPS[set_up]["deepspeed"] | sizes | {"gradient_accumulation_steps": 2}
    optimizer = torch.optim.SGD(model.parameters(), ONE_STEP["learning_rate"])
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    collator, total = bl.Collator(pack=True, share=True), sum(len(row["input_ids"]) - 1 for row in FAMILIES)
    for start in (engine.global_rank, engine.global_rank + 2):
        (-4 * bl.log_probs(engine, collator(FAMILIES[start::4])).sum() / total).backward()
        engine.step()
    engine.save_16bit_model(folder, "plain.pt")


class OwnStep(Trainer):
    def prediction_step(self, *args, **options):
        return super().prediction_step(*args, **options)


def evaluate_in_tensor_parallel(_, folder):
    options = arguments(folder, tf.Seq2SeqTrainingArguments, use_cpu=False, per_device_eval_batch_size=4)
    model = tf.AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")
    assert any(hasattr(weight, "full_tensor") for weight in model.parameters())
    trainer = Seq2SeqTrainer(model, options, COLLATOR, keep="loss")
    found = {"all": trainer.evaluate(ROWS)["eval_loss"], "each": list(map(float, trainer.results.column("loss")))}
    found["own step"] = OwnStep(model, options, COLLATOR).evaluate(ROWS)["eval_loss"]
    options.predict_with_generate = True
    found["new"] = [own.tolist() for own in trainer.predict(ROWS[:5], max_new_tokens=3).results.column("sequences")]
    Path(folder, f"{options.process_index}.json").write_text(json.dumps(found))


def generated_alone(model):
    prompts = [row["input_ids"] for row in ROWS[:5]]
    return [model.generate(torch.tensor([ids]), max_new_tokens=3)[0, len(ids) :].tolist() for ids in prompts]


def launch(program, set_up, folder):
    if set_up.startswith("ZeRO"):
        pytest.importorskip("deepspeed")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "-m", "tests.hosts.test_trainer_sharded", program.__name__, set_up, folder]
    subprocess.run(command, check=True, timeout=200)


@pytest.mark.parametrize("set_up", SET_UPS)
def test_steps_on_packed_and_on_shared_rows_equal_those_of_the_rows_alone(set_up, tmp_path):
    models = starts()
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    launch(train_on_packs, set_up, tmp_path)
    models["lora"] = with_lora(models["lora"])
    for name in ("packed", "lora") if set_up == "FSDP1" else models:
        for _ in range(2):
            models[name].zero_grad()
            after_one_step(models[name], FAMILIES, 1)
        assert_close(dict(torch.load(tmp_path / f"{name}.pt")), dict(models[name].state_dict()), 1e-4)
        for rank in range(2) if name != "lora" else ():
            loss = float((tmp_path / f"{name}{rank}").read_text())
            assert loss == pytest.approx(loss_alone(models[name], FAMILIES, 1), rel=1e-4)


def test_a_plain_backward_pass_is_scaled_by_deepspeed(tmp_path):
    launch(train_in_a_plain_loop, "ZeRO-3", tmp_path)
    after_one_step(model := starts()["lora"], FAMILIES, 1)
    assert_close(dict(torch.load(tmp_path / "plain.pt")), dict(model.state_dict()), 1e-4)


@pytest.mark.parametrize("set_up", SET_UPS)
def test_a_step_an_evaluation_and_generation_equal_those_of_the_rows_alone(set_up, tmp_path):
    launch(train_and_evaluate, set_up, tmp_path)
    (model := make()).load_state_dict(torch.load(tmp_path / "trained.pt"))
    assert_close(weights(model), after_one_step(without_dropout(make()), ROWS, SHIFT))
    each, new = [loss_alone(model, [row], SHIFT) for row in ROWS], generated_alone(model)
    for rank in range(2):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert [found["one"], *found["each"]] == pytest.approx([each[0], *each], rel=1e-5)
        assert found["all"] == pytest.approx(loss_alone(model, ROWS, SHIFT), rel=1e-5)
        assert found["new"] == new
        if "FSDP" in set_up:  # Without training, DeepSpeed runs at stage 3 only.
            assert found["untrained"] == pytest.approx(loss_alone(make(), ROWS, SHIFT), rel=1e-5)


def test_so_do_an_evaluation_and_generation_under_tensor_parallelism(tmp_path):
    (model := tiny("llama", "ForCausalLM", num_key_value_heads=2)).save_pretrained(tmp_path)
    launch(evaluate_in_tensor_parallel, "tensor parallelism", tmp_path)
    for rank in range(2):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert [found["all"], found["own step"]] == pytest.approx([loss_alone(model, ROWS, SHIFT)] * 2, rel=1e-5)
        assert found["each"] == pytest.approx([loss_alone(model, [row], SHIFT) for row in ROWS], rel=1e-5)
        assert found["new"] == generated_alone(model)


if __name__ == "__main__":
    # accelerate shards on accelerators only, so it is told that the CPUs are such. All else is real.
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    backend = "gloo", accelerate.DistributedType.MULTI_GPU
    with mock.patch.object(accelerate.PartialState, "_prepare_backend", return_value=backend):
        globals()[sys.argv[1]](*sys.argv[2:])
