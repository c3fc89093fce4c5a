"""What each of the CUDA kernel's shortcuts buys: a call's time with it closed, over that with it.

python benchmarks/routes.py LOGITS.pt
"""

import argparse
from dataclasses import replace
from functools import partial

import torch
from ours import Ours, config_for
from timing import graph_us
from workload import INPUTS, SETTINGS, Workload, make_logits, with_edits

from tokendraw.backends.cuda.kernels.base.routes import Route
from tokendraw.backends.cuda.runtime.launch import load
from tokendraw.backends.cuda.tracing import RoutedSampler

BATCHES = (1, 64, 256)
TOP_P, SMALL_K = SETTINGS["top-p"], SETTINGS["top-k+top-p"]

# The logits and requests that each is for.
CASES = {
    Route.SHORTLIST: [("model", SMALL_K)],
    Route.SUMMARIES: [("model", TOP_P), ("model", replace(SMALL_K, top_k=1000))],
    Route.NUCLEUS: [("model", TOP_P), ("model", replace(TOP_P, temperature=1))],
    Route.DENSE: [("flat", TOP_P)],
    Route.PIVOTS: [("model", TOP_P), ("model", replace(SMALL_K, top_k=1000))],
    Route.LATE_EDITS: [("model", SMALL_K)],
}


def workload(route, kind, params, model_rows, rows):
    if route == Route.LATE_EDITS:
        params = with_edits(params, model_rows.shape[1])
    return Workload(make_logits(kind, model_rows, rows), [params] * rows)


def compile_all(model_rows):
    wanted = set()
    for route, cases in CASES.items():
        config = config_for(workload(route, *cases[0], model_rows, max(BATCHES)))
        for closed in (0, route):
            variants = RoutedSampler(model_rows.device, config, closed, traced=False)._variants
            wanted |= {v for v in variants.values() if v.dtype == torch.bfloat16 and v.spec.aligned}
    load(wanted, model_rows.device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logits", help="from model_logits.py")
    model_rows = torch.load(parser.parse_args().logits).cuda()
    compile_all(model_rows)
    torch.manual_seed(0)
    for route, cases in CASES.items():
        for kind, params in cases:
            line = f"{route.name:10} {kind:5} T={params.temperature} k={params.top_k}"
            for rows in BATCHES:
                ours = Ours(workload(route, kind, params, model_rows, rows))
                without = RoutedSampler(model_rows.device, ours.config, route, traced=False)
                opened, closed = (
                    graph_us([partial(ours.run, sampler, n, ours.out) for n in range(INPUTS)])
                    for sampler in (ours.sampler, without)
                )
                line += f" | batch {rows}: {opened:.1f} us, closed {closed / opened:.2f}x"
            print(line, flush=True)


if __name__ == "__main__":
    main()
