"""The logits that typical-p keeps, found by bisection on their distance from the mean level."""

import math

import numpy as np

from ....interface.limits import GROUP
from ..kernels.cutoffs import top_p_limit
from ..kernels.mass import Softmax, exponents, kept_mass, lanes_mass
from ..kernels.records import Row
from ..kernels.row import Cutoff, kept, live_groups, open_group
from ..simd.lanes import highest, load, lowest, where
from ..simd.native import compiled, inlined
from ..simd.predicates import true_lanes

_FARTHEST = 64.0  # in log2 of a weight
_HALVINGS = 160  # enough to go from there to float32's smallest step


@inlined
def typical_range(
    row: Row, softmax: Softmax, cutoff: Cutoff, mean_level: float, share: float
) -> tuple[np.float32, np.float32]:
    """The lowest and the highest logit to keep."""
    centre = np.float32(mean_level / math.log(2))
    limit = top_p_limit(kept_mass(row, softmax, cutoff), share)
    near, far = np.float32(0), np.float32(_FARTHEST)
    for _ in range(_HALVINGS):
        if near >= far:
            break
        radius = np.float32((near + far) / 2)
        radius = radius if radius < far else near
        mass, farthest, nearest_left, _, _ = _within(row, softmax, cutoff, centre, radius)
        if mass >= limit:
            far = farthest
        else:
            near = nearest_left
    return _within(row, softmax, cutoff, centre, far)[3:]


@compiled
def _within(
    row: Row, softmax: Softmax, cutoff: Cutoff, centre: np.float32, radius: np.float32
) -> tuple[int, np.float32, np.float32, np.float32, np.float32]:
    """Of the kept tokens within `radius`: their mass, their greatest distance, a bound under the
    distances of the rest, and their lowest and highest logit."""
    mass, farthest, nearest_left = 0, np.float32(0), np.float32(np.inf)
    low, high = np.float32(np.inf), np.float32(-np.inf)
    for block in range(0, row.groups, GROUP):
        shortfalls = (exponents(softmax, load(row.maxima, block)) - centre) * -1
        nearest_left = min(nearest_left, lowest(where(shortfalls > radius, shortfalls, np.inf)))
        for offset in true_lanes((shortfalls <= radius) & live_groups(row, cutoff, block)):
            logits = open_group(row, block + offset)
            gaps = exponents(softmax, logits) - centre
            distances = where(gaps < 0, gaps * -1, gaps)
            distances = where(kept(cutoff, logits, block + offset), distances, np.inf)
            taken = distances <= radius
            mass += lanes_mass(softmax, logits, taken)
            farthest = max(farthest, highest(where(taken, distances, 0)))
            nearest_left = min(nearest_left, lowest(where(taken, np.inf, distances)))
            low = min(low, lowest(where(taken, logits, np.inf)))
            high = max(high, highest(where(taken, logits, -np.inf)))
    return mass, farthest, nearest_left, low, high
