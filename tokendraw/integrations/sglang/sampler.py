"""SGLang's `Sampler`, with tokendraw's kernels for the filters, the draw and the reports."""

import logging
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.arg_groups.overrides import model_config_of
from sglang.srt.layers import sampler as stock
from sglang.srt.runtime_context import get_device, get_server_args
from torch import Tensor

from ... import SamplerConfig
from ...interface.limits import MAX_LOGPROBS
from ..growing import GrowingSampler
from .batches import Batches
from .reports import id_table, logprobs_record, mask_capture, named_ids

_logger = logging.getLogger("sglang.tokendraw")
# What a step may need. Each has its own kernels, so that a step pays only for what it uses.
_KINDS: list[tuple[str, ...]] = [(), ("logprobs",), ("logprobs", "masks")]
_PLAIN, _LOGPROBS, _MASKS = _KINDS


def create() -> "TokendrawSampler":
    """For the published arguments, with its kernels compiled."""
    sampler = TokendrawSampler()
    device = torch.empty(0, device=get_device().device).device
    # These are dropped. Scratch memory that may be freed must come from the stream that uses it.
    for growing in sampler.new_samplers().values():
        growing.fit(device, model_config_of(get_server_args()).vocab_size)
    return sampler


class TokendrawSampler(stock.Sampler):
    def __init__(self) -> None:
        super().__init__()
        self._samplers, self._batches = self.new_samplers(), Batches()
        self._plain: tuple[Any, Any] = None, None  # the logits' shape, and a sampler that fits it

    def new_samplers(self) -> dict[tuple[str, ...], GrowingSampler]:
        least = SamplerConfig(
            vocab_size=1,
            dtypes=(),
            order="sglang",
            logprobs_mode="raw" if stock.SGLANG_RETURN_ORIGINAL_LOGPROB else "temperature",
            mask_width=1,
        )
        return {kind: GrowingSampler(replace(least, features=kind), _logger) for kind in _KINDS}

    def forward(
        self,
        logits_output: Any,
        sampling_info: Any,
        return_logprob: bool,
        top_logprobs_nums: list[int],
        token_ids_logprobs: list[Any],
        positions: Tensor,
    ) -> Tensor:
        """It takes no `logprob_logits`, which only a watermark gives. The logits are unchanged."""
        logits, info = logits_output.next_token_logits.float(), sampling_info
        rows, vocab_size = shape = logits.shape
        if not rows:
            return logits.new_empty(0, dtype=torch.int64)
        if not return_logprob and info.sampling_mask_batch_indices is None:
            if shape != self._plain[0]:
                plain, room = self._samplers[_PLAIN], _room_for(rows)
                self._plain = shape, plain.fit(logits.device, vocab_size, max_requests=room)
            tokens = self._plain[1].sample(logits, self._batches.of(info, positions, None)).tokens
            self._sync_token_ids_across_tp(tokens, info)
            return tokens

        kind, listed, named, ours, device = _PLAIN, None, [], False, logits.device
        sizes = {"max_requests": _room_for(rows)}
        if return_logprob:
            named = named_ids(token_ids_logprobs)
            most, longest = max(top_logprobs_nums), max(map(len, named), default=0)
            # Deterministic mode promises the very bits of a prefill's logprobs.
            if ours := max(most, longest) <= MAX_LOGPROBS and not self.enable_deterministic:
                kind, listed = _LOGPROBS, most
                sizes.update(max_logprobs=_room_for(most), max_logprob_token_ids=_room_for(longest))
        if info.sampling_mask_batch_indices is not None:
            kind, listed = _MASKS, listed if ours else -1
            sizes["mask_width"] = _room_for(min(max(info.sampling_mask_top_ks), vocab_size))

        sampler = self._samplers[kind].fit(device, vocab_size, (), **sizes)
        batch = self._batches.of(info, positions, listed)
        if ours and longest:
            table = id_table(named, sampler.config.max_logprob_token_ids, device)
            batch = replace(batch, logprob_token_ids=table)
        result = sampler.sample(logits, batch)
        tokens = result.tokens

        if ours:
            assert result.logprobs is not None
            record = logprobs_record(result.logprobs, logits, top_logprobs_nums, named)
            record.write_output_to(logits_output)
        elif return_logprob:
            self.output_logprob_processor.compute_logprobs(
                self._whole_logprobs(logits, info), top_logprobs_nums, token_ids_logprobs, tokens
            ).write_output_to(logits_output)
        self._sync_token_ids_across_tp(tokens, info)
        if result.masks is not None:
            logits_output.sampling_mask_output = self._build_sampling_mask_output(
                tokens,
                mask_capture(result.masks, logits, info),
                info.sampling_support_logprobs_capture_indices,
            )
        return tokens

    def _whole_logprobs(self, logits: Tensor, info: Any) -> Tensor:
        """Every token's, rounded as SGLang's deterministic mode rounds them."""
        if info.facts.all_greedy or stock.SGLANG_RETURN_ORIGINAL_LOGPROB:
            return logits.log_softmax(1)
        dtype = logits.dtype if self.rl_on_policy_target is None else torch.bfloat16
        return (logits.to(dtype) / info.temperatures).to(dtype).log_softmax(1)


def _room_for(size: int) -> int:
    """The next power of two, so that a sampler seldom has to grow."""
    return 1 << (size - 1).bit_length()
