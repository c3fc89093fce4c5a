"""The backend's optional `commit` and `find_masks`."""

import ctypes

from torch import Tensor

from ...interface.commit import Commit
from ...interface.limits import GROUP
from ...interface.masks import SamplingMasks
from . import variants
from .binding import bind_masks, bind_state, data
from .kernels.structs import address
from .stages.commit import CommitCall
from .stages.masks import MaskSearch

_COMMIT_TENSORS = [name for name in Commit._fields if name != "state"]


def commit_with_numba(commit: Commit) -> None:
    call = CommitCall()
    for name in _COMMIT_TENSORS:
        setattr(call, name, data(getattr(commit, name)))
    call.entries, call.rows = commit.entry_slots.shape[0], commit.row_slots.shape[0]
    call.width = 1 if commit.tokens.ndim == 1 else commit.tokens.shape[1]
    if commit.state is not None and commit.state.history is not None:
        call.append = variants.stage("append").address
        bind_state(call.state, commit.state)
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
