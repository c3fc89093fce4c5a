"""Compiles what the GPU tests launch most, on every core, so that no two workers build the same.

python tests/cuda/precompile.py [cuda | triton]
"""

import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context

import torch
from cuda_engine import FEATURES, VOCAB, config
from test_cuda_routes import CASES, config_for

from tokendraw import SamplerConfig
from tokendraw.backends.cuda.kernels.base.routes import SHORTCUTS
from tokendraw.backends.cuda.kernels.base.spec import Spec
from tokendraw.backends.cuda.runtime.launch import current_target
from tokendraw.backends.cuda.runtime.variants import SELF_TEST, variants
from tokendraw.testing import recipes
from tokendraw.testing.setups import SETUPS, SIZES


def setups(**changes):
    return [SamplerConfig(dtypes=[torch.bfloat16], **SIZES | s | changes) for s in SETUPS.values()]


def of_the_suite():
    plain = [SamplerConfig(vocab_size=size) for size in (recipes.SMALL, VOCAB)]
    return [variant for own in plain + setups() for variant in variants(own).values()]


def of_these_tests():
    found = [variant for name in FEATURES for variant in variants(config(name)).values()]
    for own in setups(vocab_size=VOCAB):
        found += [v for v in variants(own).values() if v.spec.aligned or v.kernel != "draw"]
    for route in CASES:
        own = config_for(route)
        for closed in {0, int(route & SHORTCUTS)}:
            traced = variants(own, replace(Spec.of(own), closed=closed, traced=True))
            found.append(traced["draw", torch.bfloat16, True, False])
    return found


def build(target, ptx, variant):
    variant.compile(target, ptx)


if __name__ == "__main__":
    start, ptx = time.perf_counter(), sys.argv[1:] != ["triton"]
    wanted = {SELF_TEST, *of_the_suite(), *(of_these_tests() if ptx else ())}
    largest_first = sorted(wanted, key=lambda v: -str(v.spec).count("True") * (v.kernel == "draw"))
    with ProcessPoolExecutor(mp_context=get_context("fork")) as pool:
        list(pool.map(partial(build, current_target(0), ptx), largest_first))
    print(f"compiled {len(wanted)} kernels in {time.perf_counter() - start:.0f} s")
