"""`parallelize`: carries a plan out."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from .compiling import compile_obstacles
from .embedding import split_embedding
from .plan import Style, parameter_owners, resolve_plan
from .swaps import find_swaps


@dataclass(frozen=True, kw_only=True)
class ParallelReport:
    """What `parallelize` did, by module name.

    Attributes:
        styles: For each linear layer and embedding.
        kept_whole: The blocks that the plan splits but the ranks cannot share evenly, and why.
        swapped: The modules that a plugin's classes have replaced.
        compile_obstacles: Why the model cannot go under `torch.compile`; empty if it can.
    """

    styles: Mapping[str, str]
    kept_whole: Mapping[str, str]
    swapped: tuple[str, ...]
    compile_obstacles: tuple[str, ...]

    @property
    def compilable(self) -> bool:
        return not self.compile_obstacles


def parallelize(
    model: nn.Module,
    mesh: DeviceMesh,
    *,
    plan: Mapping[str, str] | None = None,
    gather_logits: bool = True,
) -> ParallelReport:
    """Split a transformers model in place, for inference. Nothing is sent between the ranks.

    Its parameters are on the meta device, for `load_slices` to fill, or equal on every rank.

    Args:
        mesh: Has one dimension.
        plan: Styles by module name, with `*` for one part of a name. It overrides the entries of
            the model's own `tp_plan`.
        gather_logits: If False, the logits stay a `DTensor` that is sharded on the vocabulary.

    Raises:
        ValueError: The plan cannot be carried out. The model is then unchanged.
    """
    if mesh.ndim != 1:
        raise ValueError(f"mesh has {mesh.ndim} dimensions; pass one, such as mesh['tp']")
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise ValueError("the model is already split")
    styles, kept_whole = resolve_plan(model, mesh.size(), plan or {})
    swaps = find_swaps(model, mesh.device_type)

    for name, replacement in swaps.items():
        model.set_submodule(name, replacement)
    shared = parameter_owners(model)
    for name, style in styles.items():
        _split(model.get_submodule(name), style, mesh, gather_logits)
    for owners in shared:  # torch's styles give each module a parameter of its own
        held = [model.get_parameter(name) for name in owners]
        tied = next((parameter for parameter in held if isinstance(parameter, DTensor)), held[0])
        for name in owners:
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, tied)
    return ParallelReport(
        styles={name: style.value for name, style in styles.items()},
        kept_whole=kept_whole,
        swapped=tuple(swaps),
        compile_obstacles=compile_obstacles(model),
    )


def _split(module: nn.Module, style: Style, mesh: DeviceMesh, gather_logits: bool) -> None:
    if style is Style.REPLICATE:
        return
    if style is Style.VOCABULARY and isinstance(module, nn.Embedding):
        return split_embedding(module, mesh)
    gathered = ColwiseParallel(output_layouts=Replicate())
    sharded = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
    torch_style = {
        Style.COLWISE: ColwiseParallel(),
        Style.ROWWISE: RowwiseParallel(),
        Style.COLWISE_GATHER_OUTPUT: gathered,
        Style.ROWWISE_SPLIT_INPUT: RowwiseParallel(input_layouts=Replicate()),
        Style.VOCABULARY: gathered if gather_logits else sharded,
    }[style]
    parallelize_module(module, mesh, torch_style, src_data_rank=None)
