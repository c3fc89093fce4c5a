"""Turn an LLM's logits into next tokens, on whatever device they live on."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .interface.backend import INTERFACE_VERSION, Backend
from .interface.errors import BackendError, BackendWarning, SamplingError, TableFullError
from .interface.hooks import hookimpl
from .interface.params import SamplingParams
from .interface.sampler import Sampler, WarmupReport
from .interface.watermark import Watermark
from .registry.discovery import list_backends, plugin_errors, register, unregister
from .registry.selection import create_sampler, probe_backend, select_backend

if TYPE_CHECKING:
    from .heads.creation import create_head
    from .interface.batch import Batch
    from .interface.config import SamplerConfig
    from .interface.drafts import Drafts
    from .interface.head import Head
    from .interface.logprobs import Logprobs
    from .interface.masks import SamplingMasks
    from .interface.result import SampleResult, Status
    from .interface.verification import Verifier, VerifyResult
    from .oneshot.sampling import sample
    from .requests.table import RequestTable
    from .rl.capture import committed_masks, masks_from_logits
    from .rl.lists import HostMasks, MaskLists
    from .rl.scores import Scores
    from .rl.scoring import score, score_hidden
    from .watermark.detector import Detection, detect

__version__ = "0.1.0"

__all__ = [
    "INTERFACE_VERSION",
    "Backend",
    "BackendError",
    "BackendWarning",
    "Batch",
    "Detection",
    "Drafts",
    "Head",
    "HostMasks",
    "Logprobs",
    "MaskLists",
    "RequestTable",
    "SampleResult",
    "Sampler",
    "SamplerConfig",
    "SamplingError",
    "SamplingMasks",
    "SamplingParams",
    "Scores",
    "Status",
    "TableFullError",
    "Verifier",
    "VerifyResult",
    "WarmupReport",
    "Watermark",
    "committed_masks",
    "create_head",
    "create_sampler",
    "detect",
    "hookimpl",
    "list_backends",
    "masks_from_logits",
    "plugin_errors",
    "probe_backend",
    "register",
    "sample",
    "score",
    "score_hidden",
    "select_backend",
    "unregister",
]

_NEEDS_TORCH = {
    "Batch": ".interface.batch",
    "Drafts": ".interface.drafts",
    "Head": ".interface.head",
    "create_head": ".heads.creation",
    "Logprobs": ".interface.logprobs",
    "SamplingMasks": ".interface.masks",
    "Verifier": ".interface.verification",
    "VerifyResult": ".interface.verification",
    "RequestTable": ".requests.table",
    "SampleResult": ".interface.result",
    "SamplerConfig": ".interface.config",
    "Status": ".interface.result",
    "sample": ".oneshot.sampling",
    "committed_masks": ".rl.capture",
    "masks_from_logits": ".rl.capture",
    "HostMasks": ".rl.lists",
    "MaskLists": ".rl.lists",
    "Scores": ".rl.scores",
    "score": ".rl.scoring",
    "score_hidden": ".rl.scoring",
    "Detection": ".watermark.detector",
    "detect": ".watermark.detector",
}


def __getattr__(name: str) -> Any:
    if name not in _NEEDS_TORCH:
        raise AttributeError(f"module 'tokendraw' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_NEEDS_TORCH[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
