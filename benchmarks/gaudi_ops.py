"""Counts device operations and lazy-mode graphs under the Gaudi emulation. Nothing is timed."""

import torch

from tokendraw.backends.gaudi import SeededGenerator, random_sample
from tokendraw.backends.gaudi.emulation import Emulation, Rule

ROWS, VOCAB_SIZE = 256, 128  # no count depends on the vocabulary
SHOWN = (1, 2, 16, 64, 128, 255, 256)
KINDS = {
    "Per-row loop": lambda seed: torch.Generator().manual_seed(seed),
    "Hashed": SeededGenerator,
}


def count(make_generator):
    """By number of seeded rows: the operations of that call, and the graphs of all so far."""
    emulation, counts = Emulation("lazy", allow=[Rule.GENERATOR]), {}
    for seeded in range(1, ROWS + 1):
        probs = torch.ones(ROWS, VOCAB_SIZE)
        generators = {row: make_generator(row) for row in range(seeded)}
        emulation.operations.clear()
        with emulation:
            random_sample(probs, generators)
        counts[seeded] = emulation.operations.total(), len(emulation.graphs)
    return counts


def main():
    results = [count(make_generator) for make_generator in KINDS.values()]
    headings = [f"{kind}: {what}" for kind in KINDS for what in ("operations", "graphs")]
    print("| " + " | ".join(["Seeded rows", *headings]) + " |")
    print("|" + "---:|" * (1 + len(headings)))
    for seeded in SHOWN:
        cells = [seeded, *(number for counts in results for number in counts[seeded])]
        print("| " + " | ".join(map(str, cells)) + " |")


if __name__ == "__main__":
    main()
