"""Run by test_jax_mesh.py, since the count of devices is fixed as JAX starts."""

import math
import re
import sys
from functools import partial

import jax
import jax_cases
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_cases import COLUMNS, VOCAB, assert_same_bits

import tokendraw.jax

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)

sample = partial(tokendraw.jax.sample, vocab_size=VOCAB, logprobs_mode="processed")
logits, given = jax_cases.logits(), jax_cases.settings() | jax_cases.features()
due = sample(logits, **given)
assert not due.status.any()


def placed(shape, axis_type):
    mesh = jax.make_mesh(shape, ("rows", "vocab"), (axis_type,) * 2)

    def put(array):
        spec = P("rows", "vocab") if array.shape[1:] == (COLUMNS,) else P("rows")
        return jax.device_put(array, NamedSharding(mesh, spec))

    return jax.tree.map(put, (logits, given))


for shape, axis_type in ((1, 8), AxisType.Auto), ((2, 4), AxisType.Explicit):
    split, split_given = placed(shape, axis_type)
    compiled = jax.jit(sample).lower(split, **split_given).compile()
    assert_same_bits(compiled(split, **split_given), due)
    exchanges = re.findall(r"= (.*) (?:all-[a-z-]+|collective-permute)\(", compiled.as_text())
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(exchanges))
    largest = max(math.prod(map(int, sizes.split(","))) for sizes in shapes)
    assert largest < COLUMNS // 8, f"a collective of {largest} values on {shape}"

mesh = jax.make_mesh((8,), ("rows",), (AxisType.Auto,))
by_shard = jax.shard_map(
    lambda logits, given: sample(logits, **given),
    mesh=mesh,
    in_specs=P("rows"),
    out_specs=P("rows"),
)
assert_same_bits(jax.jit(by_shard)(logits, given), due)
assert "torch" not in sys.modules
print("the same bits")
