"""Ranks whose group has only NCCL, and FSDP2's mixed precision."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import batchloom as bl
from tests.distributed.ranks import on_ranks
from tests.simulated_device import simulated
from tests.support import a_class, alone, assert_close, tiny, token_rows

ROWS = token_rows([9, 4, 17, 6, 12, 4, 3], label=a_class)


def classifier():
    return tiny("bert", "ForSequenceClassification", num_labels=3)


def loss_alone():
    model = classifier()
    return sum(float(alone(model, row).loss) for row in ROWS) / len(ROWS)


def beside_nccl(_):
    """The group is really gloo's, but says that it is NCCL's."""
    with (
        mock.patch.object(dist, "get_backend_config", lambda group=None: "cuda:nccl"),
        mock.patch.object(dist, "new_group", wraps=dist.new_group) as made,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sums,
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers,
    ):
        loss, everyone = bl.evaluate(classifier(), ROWS, batch_size=2).metrics["loss"], bl.gather([dist.get_rank()])
    groups = {call.kwargs["group"] for call in [*sums.call_args_list, *gathers.call_args_list]}
    return loss, everyone, made.call_count, groups.isdisjoint({None, dist.group.WORLD})


def test_beside_nccl_the_ranks_talk_over_one_gloo_group_and_touch_no_gpu():
    for loss, *rest in on_ranks(2, beside_nccl):
        assert_close(loss, loss_alone())
        assert rest == [[0, 1], 1, True]


def gpu_of_a_subgroup(rank):
    group = dist.new_group([1, 2])
    if rank == 0:
        return None
    with (
        simulated("cuda"),
        mock.patch.multiple(torch.cuda, current_device=lambda: 0, device_count=lambda: 3),
        mock.patch.dict(os.environ, LOCAL_RANK=str(rank)),
        mock.patch.object(dist, "get_backend_config", lambda group=None: "cuda:nccl"),
        mock.patch.object(torch, "empty", side_effect=MemoryError) as first_buffer,
        pytest.raises(MemoryError),
    ):
        bl.gather([rank], group=group)
    return str(first_buffer.call_args.kwargs["device"])


def test_some_of_nccls_ranks_use_their_own_gpus_without_set_device():
    assert on_ranks(3, gpu_of_a_subgroup) == [None, "cuda:1", "cuda:2"]


def in_mixed_precision(_):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = tiny("llama", "ForCausalLM", hidden_size=64, initializer_range=0.1)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32))
    rows = [{"input_ids": row["input_ids"]} for row in ROWS]
    return bl.evaluate(model, rows, bl.Collator(pack=True), keep="logits", max_tokens=32).stats["batching"]


def test_fsdps_mixed_precision_is_not_held_to_float32():
    assert on_ranks(2, in_mixed_precision) == ["packed"] * 2


def sharded_after_the_collator_was_made(_):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    def insist_on_half(_, __, made):
        dtypes.append(made.dtype)
        assert made.dtype == torch.bfloat16

    model, dtypes = tiny("llama", "ForCausalLM"), []
    model.lm_head.register_forward_hook(insist_on_half)
    batch = bl.Collator(pack=True, model=model)([{"input_ids": row["input_ids"]} for row in ROWS])
    mesh, policy = dist.device_mesh.init_device_mesh("cpu", (2,)), MixedPrecisionPolicy(torch.bfloat16)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    gradients = []
    for _ in range(2):
        model.zero_grad()
        model(**batch).loss.backward()
        gradients.append([weight.grad.to_local().clone() for weight in model.parameters()])
    assert_close(*gradients)
    return dtypes.count(torch.bfloat16)


def test_a_check_of_packing_at_fsdps_first_pass_leaves_its_gradient_alone():
    assert all(passes > 2 for passes in on_ranks(2, sharded_after_the_collator_was_made))


@pytest.mark.cuda
def test_over_nccl_without_set_device():
    ranks = min(torch.cuda.device_count(), 2)
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    subprocess.run([sys.executable, *launch, "-m", "tests.distributed.test_devices"], check=True, timeout=240)


if __name__ == "__main__":
    dist.init_process_group("nccl")
    results = bl.evaluate(classifier(), ROWS, batch_size=2, device=f"cuda:{os.environ['LOCAL_RANK']}")
    assert_close(results.metrics["loss"], loss_alone(), 1e-3)
    dist.destroy_process_group()
