"""Writes tensors' addresses and sizes into the structs that the kernels read."""

from dataclasses import fields

from torch import Tensor

from ...interface.batch import Batch
from ...interface.limits import GROUP
from ...interface.masks import SamplingMasks
from ...interface.result import SampleResult
from ...interface.state import RequestState
from . import variants
from .kernels.records import Call, Masks, Source, State

_STATE_TENSORS = [field.name for field in fields(RequestState) if field.name != "config"]


def data(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def bind_source(source: Source, logits: Tensor) -> None:
    reader, strides = variants.reader(logits.dtype), logits.stride()
    source.scan, source.read = reader.scan.address, reader.read.address
    source.logits, source.stride = logits.data_ptr(), strides[-1]
    source.row_bytes = strides[-2] * logits.element_size()


def bind_core(call: Call, batch: Batch) -> None:
    call.slots, call.steps = batch.slots.data_ptr(), batch.steps.data_ptr()
    call.seeds, call.slot_count = batch.seed.data_ptr(), batch.seed.shape[0]
    call.temperature, call.top_k = data(batch.temperature), data(batch.top_k)
    call.top_p, call.min_p = data(batch.top_p), data(batch.min_p)
    call.sample_index = data(batch.sample_index)


def bind_features(call: Call, batch: Batch) -> None:
    if batch.state is not None:
        bind_state(call.state, batch.state)
    call.grammar, call.forced = data(batch.grammar_mask), data(batch.forced_tokens)
    if batch.grammar_mask is not None:
        call.grammar_width = batch.grammar_mask.shape[1]
    call.watermark.skip = data(batch.watermark_skip)
    drafts = call.drafts
    drafts.tokens = 0 if batch.drafts is None else batch.drafts.tokens.data_ptr()
    if batch.drafts is not None:
        drafts.owners, drafts.depths = data(batch.drafts.owners), data(batch.drafts.depths)
        drafts.first_rows, drafts.counts = data(batch.drafts.first_rows), data(batch.drafts.counts)
        drafts.requests, drafts.width = batch.drafts.tokens.shape
    logprobs = call.logprobs
    logprobs.wanted, logprobs.named_ids = data(batch.logprobs), data(batch.logprob_token_ids)


def bind_result(call: Call, out: SampleResult) -> None:
    call.tokens, call.status = out.tokens.data_ptr(), out.status.data_ptr()
    if out.logprobs is not None:
        logprobs = call.logprobs
        for name, tensor in vars(out.logprobs).items():
            setattr(logprobs, name, data(tensor))
    if out.masks is not None:
        bind_masks(call.masks, out.masks)


def bind_state(target: State, state: RequestState) -> None:
    for name in _STATE_TENSORS:
        if (tensor := getattr(state, name)) is not None:
            setattr(target, name, tensor.data_ptr())
    config = state.config
    target.vocab_size, target.groups = config.vocab_size, -(-config.vocab_size // GROUP)
    target.max_history, target.max_sequences = config.max_history, config.max_banned_sequences
    target.max_spills = 0 if state.spills is None else state.spills.shape[1]


def bind_masks(target: Masks, masks: SamplingMasks) -> None:
    target.counts, target.token_ids = masks.counts.data_ptr(), masks.token_ids.data_ptr()
    target.packed = masks.packed.data_ptr()
    target.width, target.packed_width = masks.token_ids.shape[1], masks.packed.shape[1]
