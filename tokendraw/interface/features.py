"""The optional features, which a config lists and a backend declares."""

from typing import NamedTuple

from .params import SETTINGS

FEATURES = (
    "penalties",  # repetition, frequency and presence
    "bias",
    "constraints",  # allowed and banned ids and sequences, n-grams, min_tokens, thinking budget
    "grammar",  # Batch.grammar_mask
    "forcing",  # Batch.forced_tokens
    "dry",
    "filters",  # top-n-sigma, typical-p, epsilon, eta and XTC
    "orders",  # implied by a config whose order is not the default
    "logprobs",
    "entropy",
    "masks",
    "watermark",  # implied by a config that has one
    "speculation",  # Batch.drafts and the Verifier protocol
    "rejection",  # verification against the draft's logits
    "processors",
)
# Each adds to one of those. A backend must name it: one that declares all of FEATURES may be
# older, and would ignore the setting.
EXTENSIONS = {
    **{s.feature: s.extends for s in SETTINGS.values() if s.feature and s.extends},
    "vllm_logprobs": "logprobs",  # a config has it exactly if its logprobs_mode is one of vLLM's
    "custom_orders": "orders",  # and this exactly if its order has no name
}
IMPLIED = {"entropy": "logprobs", "rejection": "speculation", **EXTENSIONS}

# Their settings live in `Batch.state`, which a `RequestTable` keeps.
HISTORY_FEATURES = frozenset({"penalties", "constraints", "dry", "watermark", "processors"})
STATE_FEATURES = HISTORY_FEATURES | {"bias", "filters"}
# They change logits before any filter sees them.
EDIT_FEATURES = frozenset({"penalties", "bias", "constraints", "grammar", "forcing", "dry"})
# `create_sampler` adds these to any backend.
LIBRARY_FEATURES = frozenset({"processors"})

LOGPROBS_SOURCES = ("raw", "temperature", "processed")


class LogprobsMode(NamedTuple):
    """What a config's `logprobs_mode` stands for."""

    source: str  # the distribution: one of LOGPROBS_SOURCES
    as_vllm: bool = False  # a rank counts every tie, and a greedy row is reported unfiltered at T=1
    logits: bool = False  # logits over the temperature, in place of logprobs


LOGPROBS_MODES = {
    **{source: LogprobsMode(source) for source in LOGPROBS_SOURCES},
    "vllm:raw_logprobs": LogprobsMode("raw", as_vllm=True),
    "vllm:raw_logits": LogprobsMode("raw", as_vllm=True, logits=True),
    "vllm:processed_logprobs": LogprobsMode("processed", as_vllm=True),
    "vllm:processed_logits": LogprobsMode("processed", as_vllm=True, logits=True),
}
