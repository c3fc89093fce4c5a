"""The two torch modes through which the emulation sees every operation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from .call import Call, tensors_in

_READS = frozenset({Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__, Tensor.__repr__})


class DeviceOperations(TorchDispatchMode):
    """Hands each aten operation to `run`, except while `on_host` is set."""

    def __init__(self, run: Callable[[Call], Any]) -> None:
        super().__init__()
        self._run, self.on_host = run, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.on_host:
            return func(*args, **kwargs)
        # Inference mode hands over composite operations whole, but a device gets their parts.
        if torch.is_inference_mode_enabled() or any(map(_is_inference, args)):
            with self:
                output = func.decompose(*args, **kwargs)
            if output is not NotImplemented:
                return output
        return self._run(Call(func, args, kwargs))


class HostTensors(TorchFunctionMode):
    """Tells host work from device work, and sees the reads that a CPU tensor never dispatches.

    A tensor is on the host if it was made with the string `device="cpu"`, or from host tensors
    alone. Every other one stands for a tensor on the card.
    """

    def __init__(self, operations: DeviceOperations, on_read: Callable[[str], None]) -> None:
        super().__init__()
        self._operations, self._on_read = operations, on_read
        self._host = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        values = (*args, *kwargs.values())
        names_host = "cpu" in [value for value in values if type(value) is str]
        if not (names_host or self._host or func in _READS):
            return func(*args, **kwargs)
        inputs = [tensor for value in values for tensor in tensors_in(value)]
        if not all(tensor in self._host for tensor in inputs):
            if names_host or func in _READS or (func is Tensor.copy_ and args[0] in self._host):
                self._on_read(func.__name__)
            return func(*args, **kwargs)
        if func is Tensor.to and any(isinstance(value, torch.device) for value in values):
            return func(*args, **{**kwargs, "copy": True})
        if not (names_host or inputs):
            return func(*args, **kwargs)
        self._operations.on_host = True
        try:
            output = func(*args, **kwargs)
        finally:
            self._operations.on_host = False
        self._host.update(dict.fromkeys(tensors_in(output)))
        return output


def _is_inference(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_inference()
