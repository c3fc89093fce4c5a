"""The tuned CPU backend: a vectorised scan and resolve, compiled by numba."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from ...interface.backend import Backend
from ...interface.hooks import hookimpl
from ..portable import unless_own_prf

if TYPE_CHECKING:
    import torch

    from ...interface.admission import Admissions
    from ...interface.commit import Commit
    from ...interface.config import SamplerConfig
    from ...interface.head import Projection, Screen
    from ...interface.masks import SamplingMasks
    from ...interface.sampler import Sampler
    from ...interface.scoring import ScoreOperations
    from ...interface.slices import SliceOperations

_OLDEST_NUMBA = (0, 61)
_INSTALL = "run: pip install --upgrade 'numba>={}.{}'".format(*_OLDEST_NUMBA)

_FEATURES = (
    *("penalties", "bias", "constraints", "grammar", "forcing", "dry", "filters", "orders"),
    *("thinking_message", "dry_sequences", "xtc_spared", "custom_orders"),
    *("logprobs", "vllm_logprobs", "entropy", "masks", "watermark", "speculation", "rejection"),
)


def _probe(device: torch.device) -> str | None:
    try:
        import numba
    except Exception as error:  # a mismatched NumPy or llvmlite fails in many ways
        return f"numba cannot be imported ({type(error).__name__}: {error}); {_INSTALL}"
    if numba.version_info.short < _OLDEST_NUMBA:
        return f"numba {numba.__version__} is too old; {_INSTALL}"
    if numba.config.DISABLE_JIT:
        return "numba's compiler is switched off; unset NUMBA_DISABLE_JIT"
    return None


@unless_own_prf
def _create(device: torch.device, config: SamplerConfig) -> Sampler:
    from .sampler import CpuSampler

    return CpuSampler(device, config)


def _admit(admissions: Admissions) -> None:
    _operations().admit_with_numba(admissions)


def _commit(commit: Commit) -> None:
    _operations().commit_with_numba(commit)


def _scoring() -> ScoreOperations:
    from .scoring.operations import CpuScoring

    return CpuScoring()


def _screen(projection: Projection, config: SamplerConfig, rows: int | None) -> Screen | None:
    from .head.screen import create_screen

    return create_screen(projection, config, rows)


def _slices(device: torch.device, config: SamplerConfig, start: int, stop: int) -> SliceOperations:
    from .slices.operations import CpuSlice

    return CpuSlice(device, config, start, stop)


def _find_masks(logits: torch.Tensor, sources: torch.Tensor, out: SamplingMasks) -> None:
    _operations().find_masks(logits, sources, out)


@cache
def _operations() -> ModuleType:
    return import_module(".operations", __name__)


@hookimpl
def tokendraw_backends() -> list[Backend]:
    return [
        Backend(
            name="cpu",
            device_types=("cpu",),
            priority=50,
            probe=_probe,
            create=_create,
            features=_FEATURES,
            commit=_commit,
            find_masks=_find_masks,
            slices=_slices,
            scoring=_scoring,
            screen=_screen,
            _admit=_admit,
        )
    ]
