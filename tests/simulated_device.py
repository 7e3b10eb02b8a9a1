"""An accelerator for a machine that has none: `with simulated("cuda")` or `simulated("mps")`.

Every tensor is really on the CPU, and a mark on its storage says where it is supposed to be. So views, parameters and
`model.to` need no care, and nothing is left behind in the process. The arithmetic is the CPU's. What is simulated is
the rules:

- Tensors of two places do not mix, and NumPy cannot read the device's.
- An index out of range ends the device: every later call on it fails.
- MPS has no float64.
- On CUDA only dense CPU tensors can be pinned, and a copy into pinned memory arrives when its event is waited for.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Tensor = torch.Tensor
CPU = torch.device("cpu")
_DEAD = "CUDA error: device-side assert triggered"
_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
_KERNELS_THAT_ASSERT = (
    functional.embedding,
    functional.cross_entropy,
    functional.nll_loss,
    torch.gather,
    Tensor.gather,
)
_ONLY_LOOK = (Tensor.data.__set__, Tensor.view_as, Tensor.expand_as, torch._has_compatible_shallow_copy_type)  # noqa: SLF001
_MOVES = (Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as)


def _storage(tensor):
    """transformers 4 makes its masks under `vmap`, whose tensors wrap the real ones."""
    return torch.func.debug_unwrap(tensor).untyped_storage()


def _place(tensor):
    return getattr(_storage(tensor), "place", "cpu")


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors(value)


class Device(TorchFunctionMode):
    """`pinned` and `cloned` list the bytes of each tensor that was pinned, and that was cloned on the device."""

    def __init__(self, kind):
        super().__init__()
        self.device, self.is_dead = torch.device(kind, 0), False
        self.pinned, self.cloned, self._in_flight = [], [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function.__name__ == "__get__":
            return self._attribute(function, args[0])
        if function in _ONLY_LOOK:
            return function(*args, **kwargs)
        if function in _MOVES:
            return self._move(function, *args, **kwargs)
        if function is Tensor.pin_memory:
            return self._pin(*args)
        if function is Tensor.is_pinned:
            return _place(args[0]) == "pinned"
        if function is Tensor.copy_:
            return self._copy(*args, **kwargs)
        given = list(_tensors((*args, *kwargs.values())))
        is_here = any(_place(tensor) == "device" for tensor in given)
        if function is Tensor.record_stream:
            assert is_here, "only the device's tensors have a stream"
            return None
        if (target := kwargs.get("device")) is not None and torch.device(target).type != "meta":
            kwargs["device"], is_here = CPU, torch.device(target).type != "cpu"
            if function is torch.as_tensor and isinstance(args[0], Tensor):
                return args[0] if is_here == (_place(args[0]) == "device") else self._put(args[0].clone(), is_here)
        elif is_here:
            self._require_one_place(function, args, given)
        if kwargs.pop("pin_memory", False):
            return self._pin(function(*args, **kwargs))
        if not is_here:
            return function(*args, **kwargs)
        if function in (Tensor.numpy, Tensor.__array__) and not kwargs.get("force"):
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        made = self._launch(function, args, kwargs)
        if function is Tensor.clone:
            self.cloned.append(made.nbytes)
        for tensor in _tensors([made]):
            self._put(tensor, True)
        return made

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", None)
        if name in ("device", "is_cpu", f"is_{self.device.type}") and _place(tensor) == "device":
            return self.device if name == "device" else name != "is_cpu"
        return getter(tensor)

    def _require_one_place(self, function, args, given):
        if function in _INDEXING:  # Indices may come from the CPU, and so may a value that is assigned.
            given = args[:1]
            if _place(args[0]) != "device":
                raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
        if any(tensor.ndim and _place(tensor) != "device" for tensor in given):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {function.__name__}")

    def _launch(self, function, args, kwargs):
        if self.is_dead:
            raise RuntimeError(_DEAD)
        try:
            return function(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            by_tensor = function in _INDEXING and any(True for _ in _tensors(args[1:2]))
            if (by_tensor or function in _KERNELS_THAT_ASSERT) and "out of" in str(error):
                self.is_dead = True
                raise RuntimeError(_DEAD) from None
            raise

    def _put(self, tensor, is_here):
        if is_here and not tensor.is_meta:
            if self.is_dead:
                raise RuntimeError(_DEAD)
            if self.device.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            _storage(tensor).place = "device"
        return tensor

    def _move(self, function, tensor, *args, **options):
        was_here = is_here = _place(tensor) == "device"
        targets = [{Tensor.cpu: CPU, Tensor.cuda: self.device}.get(function), options.pop("device", None), *args]
        for target in targets:
            if isinstance(target, Tensor):
                is_here, options["dtype"] = _place(target) == "device", target.dtype
            elif isinstance(target, torch.dtype):
                options["dtype"] = target
            elif target is not None and not isinstance(target, bool):
                if not isinstance(target, int) and torch.device(target).type == "meta":
                    return tensor.to("meta")
                is_here = isinstance(target, int) or torch.device(target).type != "cpu"
        options["copy"] = options.get("copy", False) or is_here != was_here
        return self._put(tensor.to(**options), is_here)

    def _pin(self, tensor):
        if _place(tensor) == "device":
            raise RuntimeError("only dense CPU tensors can be pinned")
        # As in torch, the strides are kept, and the copy then refuses a tensor that was expanded.
        pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)
        pinned.untyped_storage().place = "pinned"
        self.pinned.append(pinned.nbytes)
        return pinned

    def _copy(self, target, source, non_blocking=False):
        if non_blocking and _place(target) == "pinned" and _place(source) == "device":
            self._in_flight.append((target.zero_(), source))
            return target
        return target.copy_(source)

    def event(self, *_, **__):
        """Waiting for it delivers the copies that were started before it was recorded."""
        copies = []

        def record(*_):
            copies[:], self._in_flight = self._in_flight, []
            return event

        event = SimpleNamespace(record=record, synchronize=lambda: [to.copy_(of) for to, of in copies])
        return event


class _Stream(torch.Stream):
    def wait_stream(self, other):
        """Kernels run at once here, so there is never any to wait for."""


@contextlib.contextmanager
def simulated(kind):
    """Gives the `Device`, whose `device` is what torch's functions take."""
    device = Device(kind)
    functions = {"get_rng_state": lambda *_: torch.zeros(1), "set_rng_state": lambda *_: None}
    if kind == "cuda":
        stream = _Stream("cpu")
        stream.record_event = lambda: device.event().record()
        functions |= {
            "Stream": lambda *_: stream,
            "current_stream": lambda *_: stream,
            "stream": contextlib.nullcontext,
            "get_device_name": lambda *_: "simulated",
        }
    backend = mock.patch.multiple(torch.get_device_module(kind), **functions)
    with backend, mock.patch.object(torch, "Event", device.event), device:
        yield device
