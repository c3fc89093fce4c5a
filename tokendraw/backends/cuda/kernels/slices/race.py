"""The slice's own Gumbel-max and its score. The highest over all ranks is the token."""

import triton
import triton.language as tl

from ..base.arguments import FeatureBuffers, Logits, OptionalInputs, Rows, Scratch, State
from ..base.constants import INF, PURPOSE
from ..base.primitives import pack
from ..base.softmax import level, make_scale
from ..routes.race import load_bound_terms, race
from ..routes.rejection import no_proposal
from ..rows.noise import noise_keys
from ..rows.row import logits_of
from ..rows.scores import Noise, score
from .arguments import NOTHING, Part, Task
from .reading import load_window, make_job, open_slice


@triton.jit
def race_kernel(
    logits: Logits,
    rows: Rows,
    scratch: Scratch,
    state: State,
    optional: OptionalInputs,
    buffers: FeatureBuffers,
    part: Part,
    task: Task,
    SPEC: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, settings = open_slice(index, logits, rows, scratch, state, optional, buffers, part, SPEC)
    window, entry = load_window(task, index), tl.load(task.window + 2 * index)
    if (window.start.logit > -INF) & (settings.temperature > 0):
        job = make_job(index, settings, scratch, state, buffers, SPEC)
        # By the whole row's peak: scores are those of one device, and most slices lose early.
        scale = make_scale(window.start.logit, settings.temperature)
        noise = Noise(noise_keys(settings, PURPOSE.DRAW), job.watermark)
        terms = load_bound_terms(row, job, noise, SPEC)
        token = race(row, terms, scale, noise, window, no_proposal(scale), None, SPEC)
        entry = tl.full((), NOTHING, tl.int64)
        if token >= 0:
            x = logits_of(row, token, SPEC) + tl.zeros((1,), tl.float32)
            scores = score(x, level(x, scale), token + tl.zeros((1,), tl.int32), scale, noise, SPEC)
            entry = pack(tl.max(scores, 0).to(tl.float32), token)
    tl.store(task.out + index, entry)
