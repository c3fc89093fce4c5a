"""The slice's entry in the final race."""

import triton
import triton.language as tl

from ..kernels.arguments import Extras, FeatureScratch, Logits, Rows, Scratch, State
from ..kernels.columns import PURPOSE
from ..kernels.noise import noise_keys
from ..kernels.primitives import INF, pack
from ..kernels.race import line_up, race
from ..kernels.rejection import no_proposal
from ..kernels.row import level, logits_of, make_scale
from ..kernels.scores import Noise, score
from .arguments import NOTHING, Part, Task
from .reading import load_window, make_job, open_slice


@triton.jit
def race_kernel(
    logits: Logits,
    rows: Rows,
    scratch: Scratch,
    state: State,
    extras: Extras,
    more: FeatureScratch,
    part: Part,
    task: Task,
    SPEC: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, settings = open_slice(index, logits, rows, scratch, state, extras, more, part, SPEC)
    window, entry = load_window(task, index), tl.load(task.window + 2 * index)
    if (window.start.logit > -INF) & (settings.temperature > 0):
        job = make_job(index, settings, scratch, state, more, SPEC)
        # By the whole row's peak: scores are those of one device, and most slices lose early.
        scale = make_scale(window.start.logit, settings.temperature)
        noise = Noise(noise_keys(settings, PURPOSE.DRAW), job.mark)
        field = line_up(row, job, noise, SPEC)
        token = race(row, field, scale, noise, window, no_proposal(scale), None, SPEC)
        entry = tl.full((), NOTHING, tl.int64)
        if token >= 0:
            x = logits_of(row, token, SPEC) + tl.zeros((1,), tl.float32)
            scores = score(x, level(x, scale), token + tl.zeros((1,), tl.int32), scale, noise, SPEC)
            entry = pack(tl.max(scores, 0).to(tl.float32), token)
    tl.store(task.out + index, entry)
