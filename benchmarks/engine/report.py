"""Print the engine's tables of docs/performance.md from the results of `bench.py`.

python benchmarks/engine/report.py RESULTS.json
"""

import json
import sys
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

Cell = dict[str, Any]


def wall_gains(cell: Cell) -> list[float]:
    """Stock's time over the plugin's, for each pair of turns."""
    turns = zip(cell["stock"]["turns_ms"], cell["plugin"]["turns_ms"], strict=True)
    return [stock / plugin for stock, plugin in turns]


def gain(cell: Cell, key: str) -> float:
    return median(wall_gains(cell)) if key == "wall" else cell["stock"][key] / cell["plugin"][key]


def both(cell: Cell, key: str, digits: int = 0, unit: float = 1) -> str:
    return " / ".join(f"{cell[name][key] / unit:,.{digits}f}" for name in ("stock", "plugin"))


def main() -> None:
    cells = json.loads(Path(sys.argv[1]).read_text())["cells"]
    for shape in dict.fromkeys(cell["shape"] for cell in cells):
        header = "Requests | Sampler, GPU µs | Sampler, host µs | Step, GPU ms | Step, wall ms"
        print(f"| {shape} | {header} | Wall gain |\n|{'---|' * 7}")
        for cell in (cell for cell in cells if cell["shape"] == shape):
            name = cell["case"].capitalize() + ", drafts" * cell["drafts"]
            gains = wall_gains(cell)
            columns = [
                name * (cell["batch"] == 1), cell["batch"],
                both(cell, "gpu_us"), both(cell, "host_us"),
                both(cell, "step_gpu_us", 2, 1000), both(cell, "step_ms", 1),
                f"{median(gains):.2f} ({min(gains):.2f} to {max(gains):.2f})",
            ]  # fmt: skip
            print("|", " | ".join(map(str, columns)), "|")
        print()
    for shape in dict.fromkeys(cell["shape"] for cell in cells):
        for key in ("gpu_us", "host_us", "step_gpu_us", "wall"):
            gains = [gain(cell, key) for cell in cells if cell["shape"] == shape]
            print(
                f"{shape} {key}: {geometric_mean(gains):.2f}, {min(gains):.2f} to {max(gains):.2f}"
            )


if __name__ == "__main__":
    main()
