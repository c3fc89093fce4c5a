"""Count the draws on a model's logits in which `tokendraw.jax.sample` and a backend differ.

    python benchmarks/jax_agreement.py LOGITS.pt FOLDER jax cuda cpu [--draws 1000000]

Each name's tokens go into FOLDER, and JAX's are compared with all that it holds, so the runs may be
on different machines. Settings are random, with each filter on in half of the rows. The exit status
is 1 if the contract's bound is broken: on how often, or on how near the ties are.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import tokendraw
from tokendraw.testing.agreement import disagreements

DRAWS_PER_EXCEPTION = 100_000
ROWS = 512

Settings = dict[str, np.ndarray]


def settings_of(turn: int) -> Settings:
    dice = np.random.RandomState(turn)  # the same stream in every NumPy

    def sometimes(values: np.ndarray, otherwise: float, share: float = 0.5) -> np.ndarray:
        return np.where(dice.rand(ROWS) < share, values, otherwise).astype(np.float32)

    return {
        "seed": dice.randint(-(2**31), 2**31, (ROWS, 2), np.int32),
        "step": dice.randint(0, 100_000, ROWS, np.int32),
        "sample_index": dice.randint(0, 4, ROWS, np.int32),
        "temperature": sometimes(dice.uniform(0.3, 1.8, ROWS), 0, share=0.95),
        "top_k": sometimes(2 ** dice.uniform(0, 12, ROWS), 0).astype(np.int32),
        "top_p": sometimes(1 - 10 ** dice.uniform(-2.5, -0.2, ROWS), 1),
        "min_p": sometimes(10 ** dice.uniform(-4, -0.5, ROWS), 0),
    }


def as_batch(settings: Settings, device: str) -> tokendraw.Batch:
    tensors = {name: torch.from_numpy(values).to(device) for name, values in settings.items()}
    steps = tensors.pop("step").long()
    return tokendraw.Batch(slots=torch.arange(len(steps), device=device), steps=steps, **tensors)


def drawer(name: str, logits: Tensor) -> Callable[[Settings], np.ndarray]:
    if name == "jax":
        import jax

        from tokendraw.jax import sample

        array = jax.device_put(logits.float().numpy().astype(jax.numpy.bfloat16))
        print(f"JAX {jax.__version__} on {array.device.device_kind}", flush=True)
        jitted = jax.jit(sample)
        return lambda settings: np.asarray(jitted(array, **settings).tokens)
    config = tokendraw.SamplerConfig(
        vocab_size=logits.shape[1], max_requests=ROWS, dtypes=[logits.dtype]
    )
    sampler, placed = tokendraw.create_sampler(name, config, backend=name), logits.to(name)
    return lambda settings: sampler.sample(placed, as_batch(settings, name)).tokens.cpu().numpy()


def compare(logits: Tensor, ours: np.ndarray, theirs: np.ndarray, name: str) -> bool:
    """A difference is a near-tie if each token is the reference's, or within rounding of it."""
    turns = min(len(ours), len(theirs))
    differing, near_ties = np.argwhere(ours[:turns] != theirs[:turns]), 0
    for turn, row in differing[:100]:
        alone = as_batch({key: values[[row]] for key, values in settings_of(turn).items()}, "cpu")
        for side, tokens in (("jax", ours), (name, theirs)):
            token = torch.tensor([tokens[turn, row]])
            for case in disagreements(logits[row, None], alone, logits.shape[1], token):
                print(f"{side}: token {case.token} for {case.expected}, gap {case.gap:.1e}")
                near_ties -= not case.near_tie
        near_ties += 1
    draws = turns * ROWS
    print(f"jax and {name}: {len(differing)} of {draws:,} draws differ; near-ties: {near_ties}")
    return near_ties == len(differing) < draws / DRAWS_PER_EXCEPTION


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("logits")
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="jax, cuda or cpu")
    parser.add_argument("--draws", type=int, default=1_000_000)
    args = parser.parse_args()

    recorded = torch.load(args.logits).bfloat16()
    logits = recorded[torch.arange(ROWS) % len(recorded)]
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        draw = drawer(name, logits)
        tokens = [draw(settings_of(turn)) for turn in range(-(-args.draws // ROWS))]
        np.save(args.folder / name, np.stack(tokens).astype(np.int32))
    saved = {path.stem: np.load(path) for path in sorted(args.folder.glob("*.npy"))}
    if (ours := saved.pop("jax", None)) is None:
        return 0
    verdicts = [compare(logits, ours, theirs, name) for name, theirs in saved.items()]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
