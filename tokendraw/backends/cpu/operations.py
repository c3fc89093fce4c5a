"""The backend's optional operations."""

import ctypes

from torch import Tensor

from ...interface.admission import Admissions
from ...interface.commit import Commit
from ...interface.limits import GROUP
from ...interface.masks import SamplingMasks
from ...interface.seals import derived
from ...interface.state import RequestState
from . import variants
from .binding import bind_masks, bind_state, data
from .kernels.records import State
from .simd.structs import address
from .stages.arrivals import AdmitCall
from .stages.commit import CommitCall
from .stages.masks import MaskSearch


def _bound(state: RequestState) -> State:
    bind_state(bound := State(), state)
    return bound


def admit_with_numba(admissions: Admissions) -> None:
    call = AdmitCall(*map(data, admissions.by_slot))
    call.message, call.requests = admissions.message.ctypes.data, admissions.requests
    if (named := admissions.by_slot.logprob_token_ids) is not None:
        call.named_width = named.shape[1]
    if admissions.state is not None:
        call.state = derived(_bound, admissions.state)
    variants.kernel("admit_requests")(address(call))


def commit_with_numba(commit: Commit) -> None:
    call = CommitCall(*map(data, commit[:2] + commit[3:]))  # all but the state
    call.entry_steps = data(getattr(commit, "entry_steps", None))
    call.entries, call.rows = commit.entry_slots.shape[0], commit.row_slots.shape[0]
    call.width = 1 if commit.tokens.ndim == 1 else commit.tokens.shape[1]
    if commit.state is not None and commit.state.history is not None:
        call.append = variants.stage("append").address
        call.state = derived(_bound, commit.state)
    variants.kernel("commit")(address(call))


def find_masks(logits: Tensor, sources: Tensor, out: SamplingMasks) -> None:
    logits, sources = logits.resolve_neg(), sources.contiguous()
    search, opened = MaskSearch(), (ctypes.c_float * GROUP)()
    row = search.row
    row.read, row.opened = variants.reader(logits.dtype).read.address, address(opened)
    row.stride, row.vocab_size = logits.stride(1), out.vocab_size
    row.groups = -(-out.vocab_size // GROUP)
    search.logits, search.rows = logits.data_ptr(), logits.shape[0]
    search.row_bytes = logits.stride(0) * logits.element_size()
    search.sources, search.count = sources.data_ptr(), sources.shape[0]
    bind_masks(search.masks, out)
    variants.kernel("find_masks")(address(search))
