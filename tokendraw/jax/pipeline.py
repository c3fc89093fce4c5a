"""From logits to a result. It is written for one row, and `vmap` makes the batch."""

from collections.abc import Mapping
from functools import partial, reduce
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec, auto_axes

from .arguments import conform
from .draw import draw
from .edits import edit
from .filters import Filters, find_cut
from .floats import INFINITE_KEY, NAN_KEY, key_of
from .logprobs import report
from .noise import noise_keys
from .records import EMPTY, INVALID, NAN, OK, Plan, SampleResult
from .rows import Row, in_blocks
from .tallies import LAST_ID, Place, select

_Tree = TypeVar("_Tree")


@partial(jax.jit, static_argnames="plan")
def sample_rows(logits: Array, given: Mapping[str, Array], plan: Plan) -> SampleResult:
    def run(logits: Array, given: Mapping[str, Array]) -> SampleResult:
        logits, given = lax.stop_gradient((logits, given))
        given, valid = conform(given, logits.shape, plan.max_logprobs)
        logits, given, valid = _varying_alike((logits, given, valid))
        function = partial(_sample_row, plan=plan)
        for _ in logits.shape[:-1]:
            function = jax.vmap(function)
        return function(logits, given, valid)

    # On a mesh with explicit axes, the compiler is left to place all but the result.
    meshes = (jax.typeof(array).sharding.mesh for array in (logits, *given.values()))
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
        return run(logits, given)
    by_row = NamedSharding(mesh, PartitionSpec(*jax.typeof(logits).sharding.spec[:-1]))
    with jax.sharding.use_abstract_mesh(mesh):
        return auto_axes(run, axes=mesh.explicit_axes, out_sharding=by_row)(logits, given)


def _varying_alike(arrays: _Tree) -> _Tree:
    """In `shard_map`, a loop's state must start out varying over all the axes that it will."""
    always = [jnp.ones_like(array, bool, shape=()) for array in jax.tree.leaves(arrays)]
    return select(reduce(lax.bitwise_and, always), arrays, arrays)


def _sample_row(raw: Array, given: Mapping[str, Array], valid: Array, plan: Plan) -> SampleResult:
    # Behind a barrier, XLA neither folds a constant setting with the host's rounding, nor gives
    # one pass the logits before the model has rounded them, and another pass those after.
    floats = {name: value for name, value in given.items() if value.dtype == jnp.float32}
    raw, floats = lax.optimization_barrier((raw, floats))
    given = {**given, **floats}

    row = Row.of(in_blocks(edit(raw, given), plan.vocab_size), given["temperature"])
    filtered = row.under_min_p(given["min_p"])
    filters = Filters.of(given["top_k"], given["top_p"])
    keys = noise_keys(given["seed_low"], given["seed_high"], given["step"], given["sample_index"])
    greedy = key_of(given["temperature"]) == 0
    status = jnp.where(row.peak == NAN_KEY, NAN, jnp.where(row.peak == -INFINITE_KEY, EMPTY, OK))
    status = jnp.where(valid, status, INVALID).astype(jnp.int32)
    failed = status != OK
    token = draw(filtered, filters, keys, greedy, failed, plan)
    if "logprobs" not in given:
        return SampleResult(tokens=token, status=status)

    wanted = jnp.where(failed, -1, given["logprobs"])
    cut = Place(jnp.full_like(token, -LAST_ID), token)  # behind every token
    if plan.logprobs_mode == "raw":
        row = Row.of(in_blocks(raw, plan.vocab_size))
        wanted = jnp.where((row.peak == NAN_KEY) | (row.peak == -INFINITE_KEY), -1, wanted)
    else:
        if plan.logprobs_mode == "processed":
            row = filtered
            cut = find_cut(row, filters, (wanted >= 0) & ~greedy)
        cut = select(greedy, Place(row.peak, token + 1), cut)
    logprobs = report(row, cut, token, wanted, given.get("logprob_token_ids"), plan.max_logprobs)
    return SampleResult(tokens=token, status=status, logprobs=logprobs)
