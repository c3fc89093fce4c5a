"""Intel Gaudi: static shapes, 32-bit arithmetic, and no generator on the device."""

from __future__ import annotations

from importlib import import_module, metadata
from typing import TYPE_CHECKING

from ...interface.backend import Backend
from ...interface.hooks import hookimpl
from ...interface.lazy import lazy_names

if TYPE_CHECKING:
    import torch

    from ...interface.commit import Commit
    from ...interface.config import SamplerConfig
    from ...interface.generator import SeededGenerator
    from ...interface.sampler import Sampler
    from .from_probs import random_sample, warmup_random_sample

__all__ = ["SeededGenerator", "random_sample", "warmup_random_sample"]

__getattr__ = lazy_names(
    __name__,
    {
        "SeededGenerator": "...interface.generator",
        "random_sample": ".from_probs",
        "warmup_random_sample": ".from_probs",
    },
)
_DISTRIBUTION = "habana-torch-plugin"  # other distributions share the module's namespace

_FEATURES = (
    *("penalties", "bias", "constraints", "grammar", "forcing", "dry", "filters", "orders"),
    *("thinking_message", "dry_sequences", "xtc_spared", "custom_orders"),
    *("logprobs", "vllm_logprobs", "entropy", "masks", "watermark", "speculation", "rejection"),
)


def _probe(device: torch.device) -> str | None:
    try:
        metadata.version(_DISTRIBUTION)
    except metadata.PackageNotFoundError:
        return (
            f"habana_frameworks ({_DISTRIBUTION}) is not installed; it is not on PyPI, "
            "and comes with Intel's Gaudi software: see https://docs.habana.ai"
        )
    try:
        available = import_module("habana_frameworks.torch.hpu").is_available()
    except Exception as error:  # it loads native libraries, and asserts on torch's version
        return f"habana_frameworks failed to load: {type(error).__name__}: {error}"
    return None if available else "habana_frameworks finds no Gaudi card; check with: hl-smi"


def _create(device: torch.device, config: SamplerConfig) -> Sampler:
    from .sampler import GaudiSampler

    return GaudiSampler(device, config)


def _create_emulated(device: torch.device, config: SamplerConfig) -> Sampler:
    from .emulation import EmulatedSampler

    return EmulatedSampler(device, config)


def _probe_emulation(device: torch.device) -> None:
    return None


def _commit(commit: Commit) -> None:
    """As a graph of its own: in lazy mode it would join the caller's, which no warm-up has seen."""
    from ...interface.commit import commit_or_undo
    from .runtime import runtime_for

    end_graph = runtime_for(commit.steps.device).end_graph
    end_graph()
    commit_or_undo(commit, end_graph)


def _commit_emulated(commit: Commit) -> None:
    from .emulation import Emulation

    with Emulation.current() or Emulation():
        _commit(commit)


@hookimpl
def tokendraw_backends() -> list[Backend]:
    emulation = Backend(
        name="gaudi-emulated",
        device_types=("cpu",),
        priority=0,
        probe=_probe_emulation,
        create=_create_emulated,
        features=_FEATURES,
        commit=_commit_emulated,
    )
    return [
        Backend(
            name="gaudi",
            device_types=("hpu",),
            priority=50,
            probe=_probe,
            create=_create,
            features=_FEATURES,
            emulation=emulation,
            commit=_commit,
        )
    ]
