"""The aten operations that Gaudi runs natively, and the dtypes of their data.

The facts are those of Intel's HabanaAI/gaudi-pytorch-bridge: `scripts/hpu_op.yaml` and
`docs/Pytorch_Operators.rst` in 1.19.0, and the later `docs/Pytorch_Operators_Split_Dtypes.rst`.
Three entries are inferred: views take any dtype that the device has, `copy` takes int64 (the
bridge has a path for it), and `rand` and `randint` take what `uniform` and `random` do.

A name covers every overload and the in-place form.
"""

import torch

_DTYPES = {
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "i64": torch.int64,
    "i32": torch.int32,
    "i16": torch.int16,
    "i8": torch.int8,
    "bool": torch.bool,
}

_BY_DTYPES = {
    "f32 bf16 f16 i64 i32 i16 i8 bool": """
        _to_copy abs add addcmul all amax amin any arange cat ceil clamp clamp_max clamp_min clone
        constant_pad_nd count_nonzero div embedding empty empty_like empty_strided eq exp exp2 fill
        flip floor floor_divide fmod full full_like gather index_copy index_fill index_select
        isfinite isinf isnan isneginf isposinf log log1p log2 maximum mean minimum nan_to_num ne neg
        new_zeros pow randint random reciprocal remainder round rsqrt rsub scalar_tensor scatter
        sign sqrt sub sum trunc where zero
    """,
    "f32 bf16 f16 i64 i32 i8 bool": """
        argmax argmin cumsum ge gt le logical_and lt masked_fill repeat repeat_interleave
    """,
    "i64 i32 i16 i8 bool": """
        __ilshift__ __irshift__ __lshift__ __rshift__ bitwise_and bitwise_left_shift bitwise_not
        bitwise_or bitwise_right_shift bitwise_xor
    """,
    "f32 bf16 f16": """
        _log_softmax _softmax exponential mm multinomial rand scatter_add scatter_reduce
    """,
    "f32 bf16 f16 i64 i32": "kthvalue max min searchsorted uniform",
    "f32 bf16 f16 i32 i16 i8 bool": "logical_not zeros zeros_like",
    "f32 bf16 f16 i64 i32 i16": "argsort sort topk",
    "f32 bf16 i32 i8": "new_empty new_full new_ones",
    "f32 bf16 f16 i8 bool": "logical_or logical_xor",
    "f32 bf16 i32 i16 i8 bool": "ones_like roll",
    "f32 bf16 f16 i64 i32 i16 i8": "mul",
    "f32 bf16 i64 i32 i16 i8 bool": "expm1",
    "f32 bf16": "logsumexp",
    "f32 bf16 i32": "index_put",
    "f32 bf16 f16 i32": "index_add",
    "f32 bf16 i32 i8 bool": "ones",
    "f32 bf16 i64 i32 i8 bool": "copy",
    "f32 bf16 i32 i16": "stack",
}
_VIEWS = """
    _unsafe_view alias as_strided detach expand lift_fresh permute select slice split
    split_with_sizes squeeze t transpose unbind unsqueeze view
"""

VIEWS = frozenset(_VIEWS.split())
HOST_READS = frozenset({"_local_scalar_dense", "equal"})
DYNAMIC_SHAPES = frozenset({"_unique2", "bincount", "masked_select", "nonzero"})
LONGEST_STABLE_SORT = 37

NATIVE_DTYPES = {
    **dict.fromkeys(VIEWS, frozenset({*_DTYPES.values(), torch.uint8})),
    **{
        name: frozenset(_DTYPES[dtype] for dtype in dtypes.split())
        for dtypes, names in _BY_DTYPES.items()
        for name in names.split()
    },
}
