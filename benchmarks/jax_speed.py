"""Time `tokendraw.jax.sample` against JAX's usual samplers, on JAX's default device.

    python benchmarks/jax_speed.py LOGITS.pt [--rows 1 8 64 256] [--settings top-p] [--scan]

`model_logits.py` makes the input. All run under `jit` with traced settings, a value a row. A call
is timed on the wall clock among others in flight, as in a decoding loop, and they take turns.
With `--scan` that loop is a `lax.scan`, which leaves out the cost of calling from Python.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tokendraw.jax

INPUTS = 16  # sets of logits and seeds that the calls rotate among
SETTINGS = {
    "top-p": {"temperature": 0.7, "top_p": 0.9},
    "top-p at T=1": {"temperature": 1.0, "top_p": 0.95},
    "top-k+top-p": {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
}

Input = tuple[jax.Array, jax.Array, dict[str, jax.Array]]  # logits, seeds and settings


def ours(logits: jax.Array, seed: jax.Array, settings: dict[str, Any]) -> jax.Array:
    return tokendraw.jax.sample(logits, seed=seed[:, 0], step=seed[:, 1] >> 1, **settings).tokens


def sorting(logits: jax.Array, seed: jax.Array, settings: dict[str, Any]) -> jax.Array:
    """One sort, of values alone, gives a cut-off. One key serves the whole batch."""
    logits = logits.astype(jnp.float32) / settings["temperature"][:, None]
    ranked = jnp.sort(logits, descending=True, stable=False)
    if "top_k" in settings:
        within = jnp.arange(ranked.shape[1]) < settings["top_k"][:, None]
        ranked = jnp.where(within, ranked, -jnp.inf)
    last = (jax.nn.softmax(ranked).cumsum(1) < settings["top_p"][:, None]).sum(1, keepdims=True)
    logits = jnp.where(logits >= jnp.take_along_axis(ranked, last, 1), logits, -jnp.inf)
    return jax.random.categorical(seed[0], logits)


def bisecting(logits: jax.Array, seed: jax.Array, settings: dict[str, Any]) -> jax.Array:
    """The usual way on a TPU: each cut-off comes from a bisection over the bits of a float."""

    def highest_cut(weights: jax.Array, measure: Any, due: jax.Array) -> jax.Array:
        def try_bit(turn: jax.Array, bits: jax.Array) -> jax.Array:
            higher = bits | 1 << 29 - turn  # no weight is above 1
            enough = jnp.where(weights >= higher.view(jnp.float32), measure, 0).sum(1) >= due
            return jnp.where(enough[:, None], higher, bits)

        start = jnp.zeros((len(weights), 1), jnp.int32)
        return jax.lax.fori_loop(0, 30, try_bit, start).view(jnp.float32)

    logits = logits.astype(jnp.float32) / settings["temperature"][:, None]
    weights = jax.nn.softmax(logits)
    if "top_k" in settings:
        weights = jnp.where(weights >= highest_cut(weights, 1, settings["top_k"]), weights, 0)
    cut = highest_cut(weights, weights, settings["top_p"] * weights.sum(1))
    return jax.random.categorical(seed[0], jnp.where(weights >= cut, logits, -jnp.inf))


def make_inputs(recorded: np.ndarray, rows: int, settings: dict[str, Any]) -> list[Input]:
    dice = np.random.default_rng(rows)
    table = jax.device_put(recorded.astype(jnp.bfloat16))
    by_row = jax.device_put({name: np.full(rows, value) for name, value in settings.items()})
    return [
        (
            table[dice.integers(len(recorded), size=rows)],
            jax.device_put(dice.integers(2**32, size=(rows, 2), dtype=np.uint32)),
            by_row,
        )
        for _ in range(INPUTS)
    ]


def scanned(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda *stacked: jax.lax.map(lambda arguments: function(*arguments), stacked)


def call_us(function: Callable[..., jax.Array], inputs: list[Input]) -> float:
    start = time.perf_counter()
    jax.block_until_ready([function(*arguments) for arguments in inputs])
    return (time.perf_counter() - start) * 1e6 / INPUTS


def main() -> None:
    import torch  # only to read the file

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("logits")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 64, 256])
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scan", action="store_true")
    args = parser.parse_args()

    recorded = torch.load(args.logits).float().numpy()
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {recorded.shape[1]:,} columns")
    print("| Settings | Rows | tokendraw, µs | Sort, µs | Ratio | Bisection, µs | Ratio |")
    print("|---" * 7 + "|")
    functions = [jax.jit(scanned(f) if args.scan else f) for f in (ours, sorting, bisecting)]
    for name in args.settings:
        for rows in args.rows:
            inputs = make_inputs(recorded, rows, SETTINGS[name])
            if args.scan:
                inputs = [jax.tree.map(lambda *each: jnp.stack(each), *inputs)]
            times = [[call_us(f, inputs) for f in functions] for _ in range(args.rounds + 1)]
            own, *peers = map(statistics.median, zip(*times[1:], strict=True))  # the first compiles
            cells = " | ".join(f"{peer:,.0f} | {peer / own:.1f}" for peer in peers)
            print(f"| {name} | {rows} | {own:,.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
