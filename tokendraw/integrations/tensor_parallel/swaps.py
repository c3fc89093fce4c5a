"""Builds a plugin's own convolutions and norms to stand in for torch's."""

import inspect

from torch import nn

from ...registry.discovery import module_factories

_SWAPPABLE = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.RMSNorm)
_NOT_BEHAVIOUR = {"__init__", "__repr__", "__annotate_func__", "extra_repr", "reset_parameters"}


def find_swaps(model: nn.Module, device_type: str) -> dict[str, nn.Module]:
    """Replacements by module name. Each holds the very parameters of the module it replaces."""
    factories = module_factories(device_type)
    if unknown := [kind for kind in factories if kind not in _SWAPPABLE]:
        allowed = ", ".join(kind.__name__ for kind in _SWAPPABLE)
        raise ValueError(f"a plugin offers to replace {unknown[0]!r}; only {allowed} can be")
    swaps = {}
    for name, module in model.named_modules():
        base = next((kind for kind in factories if _behaves_as(module, kind)), None)
        if base is not None and (replacement := factories[base](module)) is not None:
            swaps[name] = _adopt_parameters(name, module, replacement)
    return swaps


def _behaves_as(module: nn.Module, base: type) -> bool:
    if not isinstance(module, base):
        return False
    if "forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks:
        return False
    return not any(
        (inspect.isroutine(value) or isinstance(value, property)) and name not in _NOT_BEHAVIOUR
        for subclass in type(module).__mro__
        if subclass not in base.__mro__
        for name, value in vars(subclass).items()
    )


def _adopt_parameters(name: str, module: nn.Module, replacement: nn.Module) -> nn.Module:
    def shapes(of: nn.Module) -> dict[str, list[int]]:
        return {key: list(parameter.shape) for key, parameter in of.named_parameters()}

    if shapes(replacement) != shapes(module):
        raise ValueError(
            f"a plugin's {type(replacement).__name__} for {name} has the parameters "
            f"{shapes(replacement)}; it needs {shapes(module)}, so that checkpoints still load"
        )
    for key, parameter in module.named_parameters():
        setattr(replacement, key, parameter)
    return replacement.train(module.training)
