"""`batchloom.hf.Trainer` under DeepSpeed and FSDP, on two CPU ranks. torchrun runs this file as their program."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import accelerate
import pytest
import torch
import transformers as tf

import batchloom as bl
from batchloom.hf import Seq2SeqTrainer
from tests.hosts.test_trainer_training import CASES
from tests.hosts.trainers import ONE_STEP, after_one_step, arguments, loss_alone, weights, without_dropout
from tests.support import assert_close

pytestmark = pytest.mark.slow
make, ROWS, COLLATOR, SHIFT = CASES["causal"]


def zero(stage):
    automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    optimization = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True}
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
    trainer.save_model(folder)
    if set_up == "FSDP1":
        with pytest.warns(bl.BatchWarning, match="left to the stock loop.*FSDP1"):
            trainer.evaluate(ROWS)
        return
    found = {"one": trainer.evaluate(ROWS[:1])["eval_loss"], "all": trainer.evaluate(ROWS)["eval_loss"]}
    found["each"] = list(map(float, trainer.results.column("loss")))
    options.predict_with_generate = True
    found["new"] = [own.tolist() for own in trainer.predict(ROWS[:5], max_new_tokens=3).results.column("sequences")]
    Path(folder, f"{options.process_index}.json").write_text(json.dumps(found))


@pytest.mark.parametrize("set_up", SET_UPS)
def test_a_step_an_evaluation_and_generation_equal_those_of_the_rows_alone(set_up, tmp_path):
    if "deepspeed" in SET_UPS[set_up]:
        pytest.importorskip("deepspeed")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, "-m", "tests.hosts.test_trainer_sharded", set_up, tmp_path], check=True, timeout=200)
    model = type(make()).from_pretrained(tmp_path)
    assert_close(weights(model), after_one_step(without_dropout(make()), ROWS, SHIFT))
    each, prompts = [loss_alone(model, [row], SHIFT) for row in ROWS], [row["input_ids"] for row in ROWS[:5]]
    new = [model.generate(torch.tensor([ids]), max_new_tokens=3)[0, len(ids) :].tolist() for ids in prompts]
    for rank in range(2) if set_up != "FSDP1" else ():
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert [found["one"], *found["each"]] == pytest.approx([each[0], *each], rel=1e-5)
        assert found["all"] == pytest.approx(loss_alone(model, ROWS, SHIFT), rel=1e-5)
        assert found["new"] == new


if __name__ == "__main__":
    # accelerate shards on accelerators only, so it is told that the CPUs are such. All else is real.
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    backend = "gloo", accelerate.DistributedType.MULTI_GPU
    with mock.patch.object(accelerate.PartialState, "_prepare_backend", return_value=backend):
        train_and_evaluate(*sys.argv[1:])
