"""Triton kernels: `cuda` for NVIDIA GPUs, and `triton`, the same without inline PTX, for AMD's."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial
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

_OLDEST_TRITON = (3, 6)
_OLDEST_CAPABILITY = (8, 0)
_FEATURES = frozenset(
    {"penalties", "bias", "constraints", "grammar", "forcing", "dry", "filters", "orders"}
    | {"thinking_message", "dry_sequences", "xtc_spared", "custom_orders"}
    | {"logprobs", "vllm_logprobs", "entropy", "masks", "watermark"}
    | {"speculation", "rejection", "processors"}
)


def _probe_triton() -> str | None:
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error}); run: pip install 'triton>=3.6'"
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        return f"Triton {triton.__version__} is too old; run: pip install 'triton>=3.6'"
    return None


def _probe(device: torch.device) -> str | None:
    import torch

    if torch.version.hip:
        return "this is a ROCm build of torch, and the kernels are for NVIDIA GPUs; see `triton`"
    return _probe_gpu(device)


def _probe_gpu(device: torch.device) -> str | None:
    import torch

    if not (torch.version.cuda or torch.version.hip):
        return "this build of torch has no CUDA; install one that has, from pytorch.org"
    if not torch.cuda.is_available():
        return "torch finds no CUDA device; check the driver and CUDA_VISIBLE_DEVICES"
    if (device.index or 0) >= torch.cuda.device_count():
        return f"there is no {device}: torch finds {torch.cuda.device_count()} CUDA devices"
    major, minor = torch.cuda.get_device_capability(device)
    if not torch.version.hip and (major, minor) < _OLDEST_CAPABILITY:
        return f"Triton needs compute capability 8.0, and {device} has {major}.{minor}"
    return _probe_triton()


def _probe_interpreter(device: torch.device) -> str | None:
    if reason := _probe_triton():
        return reason
    import triton

    if not triton.knobs.runtime.interpret:
        return "Triton's interpreter is off; set TRITON_INTERPRET=1"
    return None


@unless_own_prf
def _create(device: torch.device, config: SamplerConfig) -> Sampler:
    from .sampler import CudaSampler

    return CudaSampler(device, config)


@unless_own_prf
def _create_without_ptx(device: torch.device, config: SamplerConfig) -> Sampler:
    from .sampler import CudaSampler

    return CudaSampler(device, config, ptx=False)


def _admit(admissions: Admissions, ptx: bool = True) -> None:
    _operations().admit(admissions, ptx)


def _commit(commit: Commit, ptx: bool = True) -> None:
    _operations().commit(commit, ptx)


def _scoring() -> ScoreOperations:
    from .scoring.operations import CudaScoring

    return CudaScoring()


def _slices(
    device: torch.device, config: SamplerConfig, start: int, stop: int, ptx: bool = True
) -> SliceOperations:
    from .slices import CudaSlice

    return CudaSlice(device, config, start, stop, ptx)


def _screen(projection: Projection, config: SamplerConfig, rows: int | None) -> Screen | None:
    from .head.screen import create_screen

    return create_screen(projection, config, rows)


def _find_masks(
    logits: torch.Tensor, rows: torch.Tensor, out: SamplingMasks, ptx: bool = True
) -> None:
    _operations().find_masks(logits, rows, out, ptx)


@cache
def _operations() -> ModuleType:
    return import_module(".operations", __name__)


@hookimpl
def tokendraw_backends() -> list[Backend]:
    cuda = Backend(
        name="cuda",
        device_types=("cuda",),
        priority=50,
        probe=_probe,
        create=_create,
        features=_FEATURES,
        commit=_commit,
        find_masks=_find_masks,
        slices=_slices,
        screen=_screen,
        scoring=_scoring,
        _admit=_admit,
    )
    interpreted = replace(
        cuda, name="cuda-emulated", device_types=("cpu",), probe=_probe_interpreter
    )
    without_ptx = Backend(
        name="triton",
        device_types=("cuda",),  # ROCm's name for its devices too
        priority=5,  # under `portable`, as it has yet to pass the suite on an AMD GPU
        probe=_probe_gpu,
        create=_create_without_ptx,
        features=_FEATURES,
        commit=partial(_commit, ptx=False),
        find_masks=partial(_find_masks, ptx=False),
        slices=partial(_slices, ptx=False),
        scoring=_scoring,
        _admit=partial(_admit, ptx=False),
    )
    return [replace(cuda, emulation=interpreted), without_ptx]
