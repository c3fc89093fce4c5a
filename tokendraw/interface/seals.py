"""Remembers that tensors were checked, and notices when one of them has changed since.

A check of one tensor in Python takes over a microsecond. So the full checks run once for each
`Form`, and after that torch's own guard, which is C, compares tensors with it.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any, TypeVar

from torch import Tensor, UntypedStorage
from torch._C._dynamo.guards import TensorGuards

from .memory import ADDRESSED

_MOST_KEYS = 4096
_FORMS_A_KEY = 8
_STATIC = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}

_Record = TypeVar("_Record")
_Value = TypeVar("_Value")


def guard(*tensors: Tensor) -> Callable[..., bool]:
    """Tells whether its arguments have these tensors' classes, dtypes, devices, shapes, strides
    and dispatch keys, under the same modes. It must never be shown a nested or a sparse tensor.
    """
    make: Any = TensorGuards  # its stub omits the tensors
    if len(set(map(id, tensors))) < len(tensors):  # one guard takes no tensor twice
        guards = [make(tensor, **_STATIC) for tensor in tensors]
        return lambda *given: all(map(TensorGuards.check, guards, given))
    return make(*tensors, **_STATIC).check


def tensor_fields(record: Any) -> Callable[[Any], tuple[Any, ...]]:
    """Gives the tensors of a record of this class, and None for each that it lacks."""
    tensor = (Tensor, Tensor | None, "Tensor", "Tensor | None")
    return attrgetter(*(field.name for field in fields(record) if field.type in tensor))


def keep(known: dict[Any, tuple[_Value, ...]], key: Hashable, value: _Value) -> None:
    """Add to a bounded cache whose entries are tried in turn."""
    if len(known) >= _MOST_KEYS:
        known.clear()
    known[key] = (value, *known.get(key, ())[: _FORMS_A_KEY - 1])


class Form:
    """All that the checks found of some contiguous tensors, but for their addresses."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.matches = guard(*tensors)
        self.other_guards: tuple[Callable[..., bool], ...] = ()
        self.outline = _outline(tensors)
        self.device = tensors[0].device
        addressed = tensors if self.device.type in ADDRESSED else ()
        self.sizes = [(tensor.itemsize, tensor.nbytes) for tensor in addressed]

    def matches_otherwise(self, tensors: Sequence[Tensor]) -> bool:
        """A guard is for one set of modes, and a caller may go in and out of `inference_mode`."""
        return any(matches(*tensors) for matches in self.other_guards)


def _outline(tensors: Sequence[Tensor]) -> list[object]:
    return [(type(each), each.dtype, each.shape, each.stride(), each.device) for each in tensors]


class Seal:
    """A record's tensors as they were when they passed. It is in the record's `_seal`.

    Attributes:
        addresses: Each tensor with its address.
        storages: Those of the tensors, with their sizes.
        token: Stands for the seal, without keeping its tensors alive.
        fits: What the record was last found to fit.
        watched: The storages whose sizes are looked at too: those of outputs. One that is freed or
            resized moves, unless it is first freed and then given fewer bytes at the old address.
        state: The seal of a batch's `state`.
        derived: See `derived`.
    """

    fits: object = None
    state: "Seal | None" = None
    watched: Collection[tuple[UntypedStorage, int]] = ()

    def __init__(self, tensors: Sequence[Tensor], form: Form) -> None:
        """Raises `RuntimeError` if the storage of one of the tensors is too small."""
        self.tensors, self.form, self.token = tuple(tensors), form, object()
        self.derived: dict[object, Any] = {}
        addresses, storages = [], {}
        for tensor, (itemsize, needed) in zip(tensors, form.sizes):  # noqa: B905
            storage = tensor.untyped_storage()
            size = storages[storage] = storage.nbytes()
            if tensor.storage_offset() * itemsize + needed > size and needed:
                raise RuntimeError("a storage is too small")
            addresses.append((tensor, tensor.data_ptr()))
        self.addresses, self.storages = addresses, storages

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # a copy has other addresses, and a pickle must not hold a config's key

    def holds(self) -> bool:
        """Whether every tensor is where it was and as it was. Its values may have changed."""
        try:
            for tensor, address in self.addresses:  # plain loops are the quickest way here
                if tensor.data_ptr() != address:
                    return False
            for storage, size in self.watched:
                if storage.nbytes() != size:
                    return False
        except RuntimeError:
            return False
        form, tensors = self.form, self.tensors
        if not (form.matches(*tensors) or form.matches_otherwise(tensors)):
            return False
        return self.state is None or self.state.holds()


_forms: dict[Hashable, tuple[Form, ...]] = {}


def seal_if_known(key: Hashable, tensors: Sequence[Tensor]) -> Seal | None:
    """A seal, if `seal_checked` was given this key for tensors of the same form."""
    for form in _forms.get(key, ()):
        if form.matches(*tensors) or form.matches_otherwise(tensors):
            try:
                return Seal(tensors, form)
            except RuntimeError:
                break
    return None


def seal_checked(key: Hashable, tensors: Sequence[Tensor]) -> Seal:
    """Seal plain tensors that have passed the checks that `key` stands for."""
    outline = _outline(tensors)
    form = next((form for form in _forms.get(key, ()) if form.outline == outline), None)
    if form is None:
        keep(_forms, key, form := Form(tensors))
    elif not (form.matches(*tensors) or form.matches_otherwise(tensors)):
        form.other_guards = (guard(*tensors), *form.other_guards[:_FORMS_A_KEY])
    return Seal(tensors, form)


def derived(make: Callable[[_Record], _Value], record: _Record) -> _Value:
    """`make(record)`, worked out once for each seal. The record must have just passed the gate."""
    if not (seal := getattr(record, "_seal", None)):
        return make(record)
    if (value := seal.derived.get(make)) is None:
        value = seal.derived[make] = make(record)
    return value
