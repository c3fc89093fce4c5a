"""The tensors that tell a sampler how to draw each row."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .config import SamplerConfig
from .drafts import Drafts
from .seals import seal_if_known, tensor_fields
from .state import RequestState
from .tensors import check_tensor, leading_size

PADDING_SLOT = -1

OPTIONAL_SETTINGS = {
    "temperature": torch.float32,
    "top_k": torch.int32,
    "top_p": torch.float32,
    "min_p": torch.float32,
    "sample_index": torch.int32,
}
ROW_OPTIONS = {
    "grammar_mask": torch.int32,
    "forced_tokens": torch.int64,
    "watermark_skip": torch.bool,
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """Settings by slot, and a slot and a step by row, all contiguous and on one device.

    Shapes and dtypes are checked here. Values are read on the device at each call, so they may
    change in place, and a bad one gives its row the status INVALID.

    Attributes:
        slots: int64 [rows]. -1 marks a padding row, which gets token 0 and status OK.
        steps: int64 [rows], the count of tokens before the one being drawn.
        seed: int64 [slots], or int32 [slots, 2] (low half, high half) for devices that
            narrow 64-bit integers.
        temperature: float32 [slots]; None is 1 for all.
        top_k: int32 [slots]; None is off for all.
        top_p: float32 [slots]; None is off for all.
        min_p: float32 [slots]; None is off for all.
        sample_index: int32 [slots]; None is 0 for all.
        logprobs: int32 [slots], how many of the likeliest tokens to report, or -1 for no logprobs
            at all. None reports `max_logprobs` of them for every row.
        logprob_token_ids: int32 [slots, max_logprob_token_ids]. An id outside the vocabulary,
            such as -1, gets -inf.
        grammar_mask: int32 [rows, at least ceil(vocab_size / 32)], as xgrammar and llguidance
            write it: token t is allowed if bit t % 32 of word t // 32 is set.
        forced_tokens: int64 [rows]. A row with an id here, and not -1, gets that token.
        watermark_skip: bool [rows], True for a row to leave unmarked.
        drafts: Tentative tokens at the end of the rows' histories.
        state: From a `RequestTable`, for the features that need it.
        processors: From a `RequestTable`: users' own logits processors, by row.
    """

    slots: Tensor
    steps: Tensor
    seed: Tensor
    temperature: Tensor | None = None
    top_k: Tensor | None = None
    top_p: Tensor | None = None
    min_p: Tensor | None = None
    sample_index: Tensor | None = None
    logprobs: Tensor | None = None
    logprob_token_ids: Tensor | None = None
    grammar_mask: Tensor | None = None
    forced_tokens: Tensor | None = None
    watermark_skip: Tensor | None = None
    drafts: Drafts | None = None
    state: RequestState | None = None
    processors: Mapping[int, Callable[[Tensor, Tensor], Tensor]] | None = None

    _seal = None  # the gate gives each instance its own

    def __post_init__(self) -> None:
        # Sealing tensors of a known form takes no longer than checking them, and a call needs it.
        if torch.compiler.is_dynamo_compiling() or not self._seal_if_known():
            self._check_tensors()
        if (state := self.state) is None:
            return
        if not isinstance(state, RequestState):
            raise ValueError(f"state must be a RequestState, not {type(state).__name__}")
        if (
            state.reals.device != self.slots.device
            or state.config.max_requests < self.seed.shape[0]
        ):
            raise ValueError("state is from a table on another device, or with fewer slots")

    def _seal_if_known(self) -> bool:
        try:
            key, tensors = tensors_of(self)
            for tensor in tensors:
                if tensor.is_nested or tensor.layout is not torch.strided:
                    return False
        except (AttributeError, RuntimeError):
            return False
        if seal := seal_if_known(key, tensors):
            vars(self)["_seal"] = seal
        return seal is not None

    def _check_tensors(self) -> None:
        rows, requests = leading_size("slots", self.slots), leading_size("seed", self.seed)
        if requests == 0:
            raise ValueError("seed is empty; the settings need at least one slot")
        device = self.slots.device
        check_tensor("slots", self.slots, torch.int64, (rows,), device)
        check_tensor("steps", self.steps, torch.int64, (rows,), device)
        if self.seed.ndim == 2:
            check_tensor("seed", self.seed, torch.int32, (requests, 2), device)
        else:
            check_tensor("seed", self.seed, torch.int64, (requests,), device)
        for name, dtype in OPTIONAL_SETTINGS.items():
            if (setting := getattr(self, name)) is not None:
                check_tensor(name, setting, dtype, (requests,), device)
        self._check_features(rows, requests, device)

    def _agree(self, config: SamplerConfig) -> None:
        """Called at every draw, after the checks. A table's batch catches up with its table."""

    def _check_features(self, rows: int, requests: int, device: torch.device) -> None:
        if self.logprobs is not None:
            check_tensor("logprobs", self.logprobs, torch.int32, (requests,), device)
        if (named := self.logprob_token_ids) is not None:
            shape = (requests, _width("logprob_token_ids", named))
            check_tensor("logprob_token_ids", named, torch.int32, shape, device)
        for name in ROW_OPTIONS:
            if (tensor := getattr(self, name)) is not None:
                check_row_option(name, tensor, rows, device)
        if self.drafts is not None:
            if not isinstance(self.drafts, Drafts):
                raise ValueError(f"drafts must be a Drafts, not {type(self.drafts).__name__}")
            check_tensor("the drafts' owners", self.drafts.owners, torch.int64, (rows,), device)


_OWN_TENSORS, _DRAFTS_TENSORS = tensor_fields(Batch), tensor_fields(Drafts)


def tensors_of(batch: Batch) -> tuple[Hashable, list[Tensor]]:
    """A key for the batch's `Form`, and the tensors that it and its drafts have."""
    values, drafts = _OWN_TENSORS(batch), batch.drafts
    if drafts is not None:
        values += _DRAFTS_TENSORS(drafts)
    key = (batch.slots.numel(), drafts and drafts.tokens.numel(), *map(type, values))
    return key, [value for value in values if value is not None]


def check_row_option(name: str, tensor: Tensor, rows: int, device: torch.device) -> None:
    """Raise `ValueError` unless `tensor` can be the field `name`, one of `ROW_OPTIONS`."""
    shape = (rows, _width(name, tensor)) if name == "grammar_mask" else (rows,)
    check_tensor(name, tensor, ROW_OPTIONS[name], shape, device)


def _width(name: str, tensor: Tensor) -> int:
    leading_size(name, tensor)
    return tensor.shape[-1]
