"""Print the tables of docs/performance.md from the results of `gpu.py`, and draw the chart.

python benchmarks/report.py RESULTS.json [--chart docs/speed.svg]
"""

import argparse
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

MAIN_VOCAB = 151_936
HEADLINE = ("temperature", "top-p", "top-k+top-p", "min-p")

Cell = dict[str, Any]


def fastest(cell: Cell, *prefixes: str, clock: str = "graph") -> float | None:
    times = [us for route, us in cell[clock].items() if route.startswith(prefixes)]
    return min(times, default=None)


def speedup(cell: Cell, *peers: str) -> float:
    return fastest(cell, *(peers or ("vllm", "flashinfer", "torch"))) / fastest(cell, "tokendraw")


def chosen(
    cells: list[Cell], kind: str, settings: Iterable[str], vocab: int = MAIN_VOCAB
) -> list[Cell]:
    return [
        c for c in cells if (c["logits"], c["vocab"]) == (kind, vocab) and c["setting"] in settings
    ]


def table(header: list[str], rows: Iterable[list[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def times(cell: Cell, clock: str = "graph") -> str:
    found = [
        fastest(cell, *who, clock=clock)
        for who in (["tokendraw"], ["flashinfer", "torch"], ["vllm"])
    ]
    return " / ".join(f"{us:.1f}" if us < 100 else f"{us:.0f}" for us in found if us is not None)


def grid(cells: list[Cell], show: Callable[[Cell], str]) -> None:
    settings = list(dict.fromkeys(cell["setting"] for cell in cells))
    by_place = {(cell["batch"], cell["setting"]): show(cell) for cell in cells}
    batches = sorted({cell["batch"] for cell in cells})
    table(["Batch", *settings], ([b, *(by_place[b, s] for s in settings)] for b in batches))


def summary(cells: list[Cell]) -> None:
    rows = []
    for kind, vocab in dict.fromkeys((cell["logits"], cell["vocab"]) for cell in cells):
        headline = chosen(cells, kind, HEADLINE, vocab)
        ratios, against_vllm = ([speedup(c, *peers) for c in headline] for peers in ((), ("vllm",)))
        others = min(map(speedup, chosen(cells, kind, ("greedy", "mixed"), vocab)))
        figures = geometric_mean(ratios), min(ratios), geometric_mean(against_vllm), others
        rows.append([kind, f"{vocab:,}", *(f"{ratio:.2f}x" for ratio in figures)])
    table(
        [
            "Logits",
            "Vocabulary",
            "Fastest peer",
            "Its worst cell",
            "vLLM",
            "Greedy or mixed, worst cell",
        ],
        rows,
    )


def against_one_read(cells: list[Cell]) -> None:
    reads = {cell["batch"]: fastest(cell, "read") for cell in chosen(cells, "model", ["greedy"])}
    large = [cell for cell in chosen(cells, "model", ("greedy", *HEADLINE)) if cell["batch"] >= 256]
    print("One read:", {batch: round(us, 1) for batch, us in reads.items()})
    grid(large, lambda cell: f"{fastest(cell, 'tokendraw') / reads[cell['batch']]:.2f}x")


def draw_chart(results: dict[str, Any], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(
        1, len(HEADLINE), figsize=(10, 2.9), sharey=True, layout="constrained"
    )
    for axis, setting in zip(axes, HEADLINE, strict=True):
        cells = chosen(results["cells"], "model", [setting])
        batches = [cell["batch"] for cell in cells]
        for name in ("tokendraw", "FlashInfer", "vLLM"):
            axis.loglog(batches, [fastest(c, name.lower()) for c in cells], marker="o", label=name)
        axis.set(title=setting, xlabel="batch")
        axis.set_xticks(batches, list(map(str, batches)))
        axis.yaxis.set_major_formatter("{x:,.0f}")
        axis.minorticks_off()
        axis.grid(alpha=0.3)
    axes[0].set_ylabel(f"µs a call, {results['gpu']}")
    axes[0].legend(frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("--chart", type=Path)
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    cells = results["cells"]
    print(f"{results['gpu']}, torch {results['torch']}, Triton {results['triton']}")
    print(f"{sum(cell['mismatches'] for cell in cells)} tokens differ from the reference's")
    print("Routes that failed:", [cell["failed"] for cell in cells if cell["failed"]], "\n")
    summary(cells)
    for kind in ("model", "flat"):
        grid(chosen(cells, kind, ("greedy", *HEADLINE)), times)
    against_one_read(cells)
    featured = ("edits", "likely edits", "mixed", "watermark", "watermark+top-k", "worst row")
    grid(chosen(cells, "model", featured), times)
    verified = [cell for cell in cells if cell["setting"].startswith("verify")]
    table(["Verification", "µs"], ([cell["setting"], times(cell)] for cell in verified))
    single = [
        cell
        for cell in chosen(cells, "model", ("greedy", *HEADLINE, "mixed"))
        if cell["batch"] == 1
    ]
    grid(single, lambda cell: times(cell, "eager"))
    if arguments.chart:
        draw_chart(results, arguments.chart)


if __name__ == "__main__":
    main()
