"""C structs that Python fills in through ctypes and that compiled code reads by field name.

numba handles a struct as its address, so passing one costs a register. Its own records will not
do, as they hold no pointers.
"""

import ctypes
import inspect
from typing import Annotated, Any, TypeAlias, TypeVar, cast, get_args

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
)

# Pointer fields. Python sets them to addresses, and 0 stands for an absent tensor.
Bytes: TypeAlias = Annotated[Any, types.uint8]
Int16s: TypeAlias = Annotated[Any, types.int16]
Int32s: TypeAlias = Annotated[Any, types.int32]
Int64s: TypeAlias = Annotated[Any, types.int64]
Float32s: TypeAlias = Annotated[Any, types.float32]
BY_ADDRESS = "by address"  # annotates a field that points to a struct instead of containing it

_SCALARS = {
    bool: (ctypes.c_bool, types.boolean),
    int: (ctypes.c_int64, types.int64),
    float: (ctypes.c_double, types.float64),
    np.float32: (ctypes.c_float, types.float32),
}
_Class = TypeVar("_Class")


class _StructType(types.Type):
    pass


register_model(_StructType)(models.OpaqueModel)
# For each struct and field: its type, its offset, and whether it is a struct stored in place.
_FIELDS: dict[_StructType, dict[str, tuple[Any, int, bool]]] = {}


def _type_of(cls: Any) -> _StructType:
    return _StructType(f"tokendraw.{cls.__name__}")


def _field_types(annotation: Any) -> tuple[Any, Any]:
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    if not get_args(annotation):
        return annotation, _type_of(annotation)
    base, target = get_args(annotation)
    return ctypes.c_int64, _type_of(base) if target is BY_ADDRESS else types.CPointer(target)


def struct(cls: _Class) -> _Class:
    """Turn a class of annotations into a `ctypes.Structure` that numba knows."""
    source: Any = cls
    fields = {name: _field_types(kind) for name, kind in inspect.get_annotations(source).items()}
    layout = [(name, stored) for name, (stored, _) in fields.items()]
    body = {"_fields_": layout, "__slots__": (), "__doc__": source.__doc__}
    result = type(source.__name__, (ctypes.Structure,), body)
    _FIELDS[_type_of(source)] = {
        name: (kind, getattr(result, name).offset, issubclass(stored, ctypes.Structure))
        for name, (stored, kind) in fields.items()
    }
    return cast(_Class, result)


def caster(cls: type) -> Any:
    """A function for compiled code that takes an address as a struct of this class."""

    def as_struct(typing: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

        return _type_of(cls)(types.int64), emit

    return intrinsic(as_struct)


def address(value: Any) -> int:
    """Where a struct lies, for Python."""
    return ctypes.addressof(value)


@infer_getattr
class _FieldTypes(AttributeTemplate):
    key = _StructType

    def generic_resolve(self, owner: _StructType, name: str) -> Any:
        return _FIELDS[owner][name][0] if name in _FIELDS[owner] else None


def _field_at(context: Any, builder: Any, base: Any, kind: Any, offset: int) -> Any:
    place = builder.gep(base, [ir.IntType(64)(offset)])
    return builder.bitcast(place, context.get_data_type(kind).as_pointer())


@lower_getattr_generic(_StructType)
def _get(context: Any, builder: Any, owner: _StructType, base: Any, name: str) -> Any:
    kind, offset, in_place = _FIELDS[owner][name]
    place = _field_at(context, builder, base, kind, offset)
    if in_place:
        return builder.bitcast(place, base.type)
    return context.unpack_value(builder, kind, place)


@lower_setattr_generic(_StructType)
def _set(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    kind, offset, in_place = _FIELDS[signature.args[0]][name]
    assert not in_place, f"{name} is stored in place: set its fields"
    value = context.cast(builder, values[1], signature.args[1], kind)
    context.pack_value(builder, kind, value, _field_at(context, builder, values[0], kind, offset))
