"""What inline PTX buys on an NVIDIA GPU: the time of the backend `triton` over that of `cuda`.

python benchmarks/twins.py LOGITS.pt
"""

import argparse
import statistics
from functools import partial

import torch
from ours import Ours
from timing import graph_us
from workload import INPUTS, SETTINGS, Workload, make_logits, with_edits

import tokendraw


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logits", help="from model_logits.py")
    model_rows = torch.load(parser.parse_args().logits).cuda()
    torch.manual_seed(0)
    settings = SETTINGS | {"edits": with_edits(SETTINGS["top-k+top-p"], model_rows.shape[1])}
    cells = [("model", name, rows) for name in settings for rows in (1, 64, 256)]
    ratios = []
    for kind, name, rows in [*cells, ("flat", "top-p", 8), ("flat", "top-p", 256)]:
        ours = Ours(Workload(make_logits(kind, model_rows, rows), [settings[name]] * rows))
        twin = tokendraw.create_sampler("cuda", ours.config, backend="triton")
        with_ptx, without = (
            graph_us([partial(ours.run, sampler, n, ours.out) for n in range(INPUTS)])
            for sampler in (ours.sampler, twin)
        )
        ratios.append(without / with_ptx)
        print(f"{kind} {name}, batch {rows}: {with_ptx:.1f} us, {ratios[-1]:.2f}x", flush=True)
    print(f"geometric mean: {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
