"""Other ways to score from hidden states. Each is left out if its package is missing."""

import importlib.util
import sys
import types
from pathlib import Path

import torch


def _load(package: str, path: str) -> types.ModuleType:
    """One file of a package, with none of the package's start-up, which imports a whole trainer."""
    spec = importlib.util.find_spec(package) if package not in sys.modules else None
    root = Path(spec.submodule_search_locations[0]) if spec else None
    if root is None and package not in sys.modules:
        raise ImportError(f"{package} is not installed")
    root, parts = root or Path(sys.modules[package].__path__[0]), path.split(".")
    for depth in range(len(parts)):
        folder = root.joinpath(*parts[:depth])
        _stand_in(".".join([package, *parts[:depth]]), __path__=[str(folder)])
    return importlib.import_module(f"{package}.{path}")


def _stand_in(name: str, **names: object) -> None:
    vars(sys.modules.setdefault(name, types.ModuleType(name))).update(names)


def dense():
    """The whole logits. On a GPU, what follows the matmul is compiled."""
    pick = torch.compile(picked, dynamic=False) if torch.cuda.is_available() else picked

    def run(hidden, weight, tokens, ids=None):
        logits = hidden @ weight.T
        if ids is None:
            return pick(logits, tokens)
        kept = logits.gather(1, ids.clamp(min=0)).float().masked_fill(ids < 0, -torch.inf)
        return kept.log_softmax(1).where(ids == tokens[:, None], 0).sum(1)

    return run


def picked(logits, tokens):
    return logits.float().log_softmax(1).gather(1, tokens[:, None])[:, 0]


def trl():
    """`ChunkedLogProbFunction`, with the tile width that TRL's trainers give it."""
    from contextlib import nullcontext

    function = _load("trl", "kernels.chunked_logprob").ChunkedLogProbFunction
    _stand_in("trl.trainer.utils", maybe_gather_lm_head_ctx=lambda *_: nullcontext())

    def run(hidden, weight, tokens, ids=None):
        return function.apply(hidden, weight, None, tokens, 1.0, 32768, None, 1.0, (), ids, None)[0]

    return run


def verl():
    _stand_in(
        "verl.utils.device",
        get_device_capability=torch.cuda.get_device_capability,
        get_device_name=lambda: "cuda",
        get_torch_device=lambda: torch.cuda,
        is_cuda_available=True,
    )
    function = _load("verl", "utils.kernel.linear_cross_entropy").LinearCrossEntropy
    return lambda hidden, weight, tokens: function.apply(hidden, weight, tokens, 1.0, "none")[0]


def liger():
    """Liger's kernel for this GPU if NVIDIA's CuTe DSL is installed, or else its torch fallback."""
    module = _load("liger_kernel", "ops.fused_linear_scaled_cross_entropy")
    function, rest = module._FusedLinearPPOFallbackFunction, [False, None, None]
    if importlib.util.find_spec("cutlass"):
        function, rest = module.LigerFusedLinearScaledCrossEntropyFunction, []
    return lambda hidden, weight, tokens: -function.apply(hidden, weight, tokens, 1.0, -100, *rest)
