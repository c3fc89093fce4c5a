"""The screen's inner loop, in LLVM IR that names no CPU."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

TOKENS = 4  # share each load of the hidden state; their sums fill half of AVX2's registers
_COLUMNS = 32
_CACHE_LINE = 64
_I8, _I16, _I32 = (ir.IntType(bits) for bits in (8, 16, 32))


def _vector(builder: Any, base: Any, index: Any, element: Any) -> Any:
    place = builder.bitcast(
        builder.gep(base, [index]), ir.VectorType(element, _COLUMNS).as_pointer()
    )
    return builder.sext(builder.load(place, align=1), ir.VectorType(_I32, _COLUMNS))


def _pair_sums(builder: Any, products: Any) -> Any:
    """In this form, LLVM finds the one instruction that multiplies int16s and adds neighbours."""
    picks = ir.VectorType(_I32, _COLUMNS // 2)
    even, odd = (picks(list(range(start, _COLUMNS, 2))) for start in (0, 1))
    return builder.add(*(builder.shuffle_vector(products, products, part) for part in (even, odd)))


def _call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    prototype = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), operands)


@intrinsic
def dot_products(typing: Any, codes: Any, stride: Any, whole: Any, count: Any, ahead: Any) -> Any:
    """`count` int16s times each of TOKENS rows of int8s, summed in int32. 32 must divide `count`.

    Meanwhile it prefetches as many bytes as it reads, from the address `ahead` on.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        codes, stride, whole, count, ahead = values
        number, zeros = count.type, ir.VectorType(_I32, _COLUMNS // 2)(None)
        ahead = builder.inttoptr(ahead, cgutils.voidptr_t)
        rows = [builder.gep(codes, [builder.mul(stride, number(row))]) for row in range(TOKENS)]
        sums = [cgutils.alloca_once_value(builder, zeros) for _ in rows]
        with cgutils.for_range_slice(builder, number(0), count, number(_COLUMNS)) as (at, _):
            coming = builder.gep(ahead, [builder.mul(at, number(TOKENS))])
            for line in range(0, TOKENS * _COLUMNS, _CACHE_LINE):
                target = builder.gep(coming, [number(line)])
                _call(builder, "llvm.prefetch.p0", ir.VoidType(), target, _I32(0), _I32(3), _I32(1))
            hidden = _vector(builder, whole, at, _I16)
            for row, total in zip(rows, sums, strict=True):
                pairs = _pair_sums(builder, builder.mul(_vector(builder, row, at, _I8), hidden))
                builder.store(builder.add(builder.load(total), pairs), total)
        reduce = f"llvm.vector.reduce.add.v{_COLUMNS // 2}i32"
        totals = [_call(builder, reduce, _I32, builder.load(total)) for total in sums]
        return context.make_tuple(builder, signature.return_type, totals)

    result = types.UniTuple(types.int32, TOKENS)
    return result(codes, types.int64, whole, types.int64, types.int64), emit
