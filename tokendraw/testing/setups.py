"""The few configs that the features' tests share, since each may cost a backend a compilation."""

from typing import Any

from .. import Watermark
from ..interface.features import EXTENSIONS
from .recipes import MEDIUM

VOCAB = 203  # several groups of 64, and no whole number of groups, mask words or mask bytes

_EDITS = ("penalties", "bias", "constraints", "grammar", "forcing", "dry")
_REPORTS = ("logprobs", "entropy", "masks")

# A backend gets each one without the features that it does not declare.
SETUPS: dict[str, dict[str, Any]] = {
    "everything": {
        "features": (*_EDITS, *_REPORTS, *EXTENSIONS, "filters", "speculation", "rejection"),
        "logprobs_mode": "processed",
    },
    "edits": {"features": _EDITS},
    "serving": {"features": ("penalties", "bias", "logprobs"), "vocab_size": MEDIUM},
    "speculation": {"features": ("speculation", "rejection")},
    "transformers": {
        "features": ("penalties", "bias", *_REPORTS, "filters"),
        "order": "transformers",
        "logprobs_mode": "temperature",
    },
    "llama.cpp": {
        "features": (*_EDITS, *_REPORTS, *EXTENSIONS, "filters"),
        "order": "llama.cpp",
        "logprobs_mode": "processed",
        "vocab_size": MEDIUM,
    },
    "top-p first": {
        "features": ("penalties", "bias", "logprobs"),
        "order": ("temperature", "top_p", "top_k", "min_p"),
        "vocab_size": MEDIUM,
    },
    "shuffled": {
        "features": (*_REPORTS, "filters", "xtc_spared"),
        "order": (
            *("xtc", "top_p", "top_k", "eta_cutoff", "temperature"),
            *("typical_p", "top_n_sigma", "min_p", "epsilon_cutoff"),
        ),
        "logprobs_mode": "processed",
    },
    "marked": {
        "features": (*_EDITS, "filters", "speculation"),
        "watermark": Watermark(key=2**63 + 5, context_width=2, alpha=0.4, max_history=9),
    },
    "marked-always": {"watermark": Watermark(key=42, deduplicate_contexts="none")},
    "marked-wide": {
        "watermark": Watermark(key=7, context_width=5, deduplicate_contexts="all", float64=True)
    },
}

SIZES: dict[str, Any] = {
    "vocab_size": VOCAB,
    "max_requests": 64,
    "max_history": 256,
    "max_banned_sequences": 48,
    "max_logprobs": 8,
    "max_logprob_token_ids": 4,
    "mask_width": 10,
    "max_drafts": 3,
}
