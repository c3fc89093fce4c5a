"""One aten operation with its arguments, in the form that the checks read."""

from collections.abc import Hashable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

_SEQUENCES = (list, tuple)


class Call:
    """`name` has no overload or in-place underscore; `arguments` are by their names in aten."""

    def __init__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator, self._args, self._kwargs = operator, args, kwargs
        self.name, positions = _describe(operator)
        self.arguments = dict(zip(positions, args, strict=False), **kwargs)

    def run(self, /, **changes: Any) -> Any:
        if changes:
            return self.operator(**{**self.arguments, **changes})
        return self.operator(*self._args, **self._kwargs)

    def tensors(self, skipping: frozenset[str] = frozenset()) -> Iterator[Tensor]:
        for name, value in self.arguments.items():
            if name not in skipping:
                yield from tensors_in(value)

    def signature(self) -> Hashable:
        """What the device's graph cache tells apart: shapes, dtypes, contiguity and scalars."""
        return self.operator, *self._kwargs, *map(_signature, self.arguments.values())


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, _SEQUENCES):
        return [item for item in value if isinstance(item, Tensor)]
    return [value] if isinstance(value, Tensor) else []


@cache
def _describe(operator: Any) -> tuple[str, list[str]]:
    name = operator.overloadpacket.__name__
    positions = [argument.name for argument in operator._schema.arguments]
    return name if name.endswith("__") else name.removesuffix("_"), positions


def _signature(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.is_contiguous()
    kind: Any = type(value)  # part of the signature, as True, 1 and 1.0 are all equal
    if issubclass(kind, _SEQUENCES):
        return tuple(map(_signature, value))
    return kind, None if issubclass(kind, torch.Generator) else value
