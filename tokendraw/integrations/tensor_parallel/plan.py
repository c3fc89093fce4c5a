"""Decides a style for each linear layer and embedding, before anything is changed."""

import re
from collections.abc import Mapping
from enum import Enum
from typing import Any

from torch import nn

from .heads import head_counts


class Style(Enum):
    COLWISE = "colwise"
    ROWWISE = "rowwise"
    COLWISE_GATHER_OUTPUT = "colwise_gather_output"
    ROWWISE_SPLIT_INPUT = "rowwise_split_input"
    VOCABULARY = "vocabulary"
    REPLICATE = "replicate"


_STYLES = {style.value: style for style in Style} | {
    "embedding_rowwise": Style.VOCABULARY,
    "embedding_colwise": Style.COLWISE_GATHER_OUTPUT,
    "replicated_with_grad_allreduce": Style.REPLICATE,  # they differ only in training
}
_PAIRED = {Style.COLWISE, Style.ROWWISE}  # between these two, each rank works on its own slice


def resolve_plan(
    model: Any, ranks: int, overrides: Mapping[str, str]
) -> tuple[dict[str, Style], dict[str, str]]:
    """The styles by module name, and the blocks that must stay whole, with the reason."""
    modules = dict(model.named_modules())
    styles = {
        name: Style.REPLICATE
        for name, module in modules.items()
        if isinstance(module, nn.Linear | nn.Embedding)
    }
    own = {key: style for key, style in (model.tp_plan or {}).items() if key not in overrides}
    styles |= _match(model, own, must_match=False)
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    tables = {id(getattr(module, "weight", None)) for module in ends}
    styles |= {name: Style.VOCABULARY for name in styles if id(modules[name].weight) in tables}
    styles |= _match(model, overrides, must_match=True)

    kept_whole = {}
    for block, members in _blocks(styles).items():
        if reason := _why_uneven(model, {name: styles[name] for name in members}, ranks):
            kept_whole[block] = reason
            styles |= dict.fromkeys(members, Style.REPLICATE)
    for name, style in styles.items():
        if style is not Style.REPLICATE and getattr(modules[name], "max_norm", None) is not None:
            raise ValueError(f"{name} has max_norm, so it cannot be split; plan it as 'replicate'")
    for owners in parameter_owners(model):
        holders = [name.rpartition(".")[0] for name in owners]
        if len({styles[name] for name in holders if name in styles}) > 1:
            raise ValueError(f"{' and '.join(holders)} share a parameter; give them one style")
    return styles, kept_whole


def parameter_owners(model: nn.Module) -> list[list[str]]:
    """For each parameter, all the names that it goes by."""
    owners: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owners.setdefault(id(parameter), []).append(name)
    return list(owners.values())


def _match(model: nn.Module, plan: Mapping[str, str], *, must_match: bool) -> dict[str, Style]:
    targets: dict[str, object] = {**dict(model.named_modules()), **dict(model.named_parameters())}
    styles = {}
    for pattern, style_name in plan.items():
        if style_name not in _STYLES:
            raise ValueError(
                f"the plan gives {pattern!r} the unknown style {style_name!r}; "
                f"choose from {', '.join(_STYLES)}"
            )
        style = _STYLES[style_name]
        expression = re.compile(re.escape(pattern).replace(r"\*", r"[^.]+"))
        names = list(filter(expression.fullmatch, targets))
        if must_match and not names:
            raise ValueError(f"the plan's {pattern!r} matches no module")
        for name in names:
            target = targets[name]
            if isinstance(target, nn.Linear | nn.Embedding):
                styles[name] = style
            elif style is not Style.REPLICATE:
                raise ValueError(
                    f"the plan makes {name} {style_name}, but it is a {type(target).__name__}, "
                    "and only linear layers and embeddings can be split"
                )
    return styles


def _blocks(styles: Mapping[str, Style]) -> dict[str, list[str]]:
    """The column-wise and row-wise layers, by the nearest ancestor that has both kinds."""
    paired = [name for name, style in styles.items() if style in _PAIRED]
    kinds: dict[str, set[Style]] = {}
    for name in paired:
        for ancestor in _ancestors(name):
            kinds.setdefault(ancestor, set()).add(styles[name])
    blocks: dict[str, list[str]] = {}
    for name in paired:
        block = next((above for above in _ancestors(name) if kinds[above] == _PAIRED), "")
        blocks.setdefault(block, []).append(name)
    return blocks


def _ancestors(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in reversed(range(len(parts)))]


def _why_uneven(model: nn.Module, members: Mapping[str, Style], ranks: int) -> str | None:
    for name, style in members.items():
        width = model.get_parameter(f"{name}.weight").shape[0 if style is Style.COLWISE else 1]
        counts = head_counts(model.get_submodule(name.rpartition(".")[0]), width)
        for count, noun in [*((count, "heads") for count in counts), (width, "features")]:
            if count % ranks:
                return f"{ranks} ranks cannot share its {count} {noun} evenly"
    return None
