"""From the draws at a verification's rows to each request's tokens."""

from ....interface.batch import PADDING_SLOT
from ....interface.result import Status
from ..kernels.records import NO_TOKEN, as_call
from ..simd.native import advance


def accept(call_address: int) -> None:
    """As `accept_drafts`, with no temporary tensors."""
    call = as_call(call_address)
    drafts, out = call.drafts, call.verdicts
    for request in range(drafts.requests):
        first, count = drafts.first_rows[request], drafts.counts[request]
        tokens = advance(out.tokens, request * (drafts.width + 1))
        for depth in range(drafts.width + 1):
            tokens[depth] = NO_TOKEN
        out.counts[request], out.status[request] = 0, Status.INVALID.value
        if not (0 <= count <= drafts.width and 0 <= first < call.rows - count):
            continue
        for depth in range(count + 1):
            row = first + depth
            out.status[request] = call.status[row]
            if call.status[row] != Status.OK.value or call.slots[row] == PADDING_SLOT:
                break
            tokens[depth], out.counts[request] = call.tokens[row], depth + 1
            if depth < count and tokens[depth] != drafts.tokens[request * drafts.width + depth]:
                break
