"""Models whose forward pass has collectives of its own: DDP, FSDP and ZeRO-3."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from inspect import ismethod
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from batchloom.core.adapters import swapped
from batchloom.core.errors import BatchError
from batchloom.distributed.lockstep import Lockstep


def without_ddp(model: Any, *, together: bool, group: Any = None) -> Any:
    """The module inside DDP, whose own forward would wait for ranks that have no batch.

    If the ranks run `together`, they take the first one's buffers, as DDP would have them do. With a `group`, only its
    ranks are here to take them.
    """
    outer = [model, *(model.children() if type(model).__name__ == "OptimizedModule" else ())]
    ddp = next((module for module in outer if isinstance(module, DistributedDataParallel)), None)
    if ddp is None:
        return model
    group = ddp.process_group if group is None else group
    for buffer in ddp.module.buffers() if together and ddp.broadcast_buffers else ():
        dist.broadcast(buffer, dist.get_global_rank(group, 0), group)
    return ddp.module


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor")


def is_fsdp1(module: Any) -> bool:
    return type(module).__name__ == "FullyShardedDataParallel"


def gathers_in_parts(layer: nn.Module) -> bool:
    """Whether calling its `forward` gathers weights from all ranks. FSDP2 and ZeRO-3 gather its own before that."""
    if any(map(is_fsdp1, layer.modules())):
        return True
    parts = list(layer.modules())[1:]
    return any(hasattr(part, "unshard") or any(hasattr(own, "ds_id") for own in part.parameters()) for part in parts)


def fsdp_modules(model: Any) -> list[Any]:
    """The modules that `fully_shard` was applied to, outermost first."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not isinstance(model, nn.Module):
        return []
    if any(map(is_fsdp1, model.modules())):
        raise BatchError("FullyShardedDataParallel (FSDP1) is not supported. Shard the model with fully_shard (FSDP2).")
    return [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)]


class ShardedWeights:
    """Lets each rank run an FSDP2 model as often as it likes, or not at all.

    A module's weights can only be gathered by all ranks at once. So a rank that is about to run one names it in the
    status, and all gather it: idle ranks too, and those at another layer, which drop it again. No rank computes
    anything that it does not need, and probes, retries and generation need no care of their own.
    """

    def __init__(self, modules: list[Any], lockstep: Lockstep) -> None:
        self._modules, self._lockstep = modules, lockstep
        self._holders = [next(_holders(module, set(modules)), None) for module in modules]

    def _is_sharded(self, index: int) -> bool:
        holder = self._holders[index]
        return holder is not None and is_sharded(next(holder.parameters(recurse=False)))

    def _ensure(self, *indices: int) -> None:
        for index in indices:
            if self._is_sharded(index):
                self._lockstep.need(index)

    def _ensuring(self, index: int, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            self._ensure(index)
            return method(*args, **kwargs)

        return call

    def _reshard(self, index: int) -> None:
        """FSDP may ignore `reshard` during a pass, so an empty pass, which needs no collective, ends that first."""
        if not self._is_sharded(index):
            self._pass_emptily([self._modules[index]])
        self._modules[index].reshard()

    def _serve(self, needs: list[int], own: int | None) -> None:
        for index in needs:
            stays = index == own or not self._is_sharded(index)
            self._reshard(index)  # `unshard` skips its collective if the module is gathered already.
            self._modules[index].unshard()
            if not stays:
                self._reshard(index)

    @contextlib.contextmanager
    def gathered_on_demand(self) -> Iterator[None]:
        if not self._modules or self._lockstep.ranks.size == 1:
            yield
            return
        self._lockstep.serve_needs(len(self._modules), self._serve)
        with contextlib.ExitStack() as stack:
            self._pass_emptily(self._modules)
            for index, module in enumerate(self._modules):
                stack.callback(self._reshard, index)
                if index and isinstance(module, nn.Linear):
                    stack.enter_context(_called_together(module, self._gathered_with(index)))
                # `generate` calls an encoder directly, which may use the root's embeddings.
                for part in [module, *(module.children() if index == 0 else ())]:
                    hook = part.register_forward_pre_hook(lambda *_, index=index: self._ensure(index), prepend=True)
                    stack.callback(hook.remove)
                # After `register_fsdp_forward_method`, a method such as `generate` gathers the weights too.
                own = {name: self._ensuring(index, value) for name, value in vars(module).items() if ismethod(value)}
                stack.enter_context(swapped(module, **own))
            try:
                yield
                self._lockstep.serve_needs(0, None)
            except BaseException:
                getattr(self._modules[0], "reset_iter_state", lambda: None)()
                raise
        self._pass_emptily(self._modules)
        for module in self._modules:
            module.reshard()

    def _gathered_with(self, head: int) -> list[nn.Module]:
        """The modules that are sharded as one with this one, as the last norm often is with the vocabulary head."""
        self._reshard(head)
        sharded = [index for index in range(len(self._modules)) if self._is_sharded(index) and index != head]
        self._modules[head].unshard()
        others = [self._modules[index] for index in sharded if not self._is_sharded(index)]
        self._reshard(head)
        return others

    @staticmethod
    def _pass_emptily(modules: Iterable[Any]) -> None:
        """An empty forward pass of each module.

        Before the work, it sets FSDP up from the root, and a module that keeps its weights afterwards will never have
        to be asked for. After the work, it gives every rank the same last module, which the next backward prefetches.
        """
        from torch.distributed.fsdp import register_fsdp_forward_method

        for module in modules:
            module.batchloom_empty_pass = lambda: None
            register_fsdp_forward_method(module, "batchloom_empty_pass")
            module.batchloom_empty_pass()
            del module.batchloom_empty_pass


@contextlib.contextmanager
def _called_together(head: nn.Module, others: list[nn.Module]) -> Iterator[None]:
    """A head that is called without the others of its group calls them, emptily.

    Older torch would wait for those calls, and so not gather the group for the next pass.
    """
    called: set[nn.Module] = set()

    def call_others(_: nn.Module, inputs: tuple[Any, ...], __: Any) -> None:
        for module in set(others) - called:
            with swapped(module, forward=lambda states: states):
                module(inputs[0])
        called.clear()

    with contextlib.ExitStack() as stack:
        for module in others:
            stack.enter_context(module.register_forward_pre_hook(lambda own, _: called.add(own)))
        if others:
            stack.enter_context(head.register_forward_hook(call_others))
        yield


def _holders(module: nn.Module, sharded: set[Any]) -> Iterator[nn.Module]:
    """The modules that hold the weights which this one gathers."""
    if next(module.parameters(recurse=False), None) is not None:
        yield module
    for child in module.children():
        if child not in sharded:
            yield from _holders(child, sharded)
