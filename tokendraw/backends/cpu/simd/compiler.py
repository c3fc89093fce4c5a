"""A shorter way through numba's compiler, for code that has no arrays and raises nothing.

numba optimises each function with all that it calls, and makes machine code of it. Here an inner
function stays LLVM IR, and only the entry point that it is linked into goes through LLVM.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Any

import numba
from numba.core import compiler, ir, typed_passes, untyped_passes
from numba.core.caching import FunctionCache, NullCache
from numba.core.ccallback import CFunc
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_machinery import FunctionPass, PassManager, register_pass
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.extending import intrinsic

from .builtins import BUILTINS


@register_pass(mutates_CFG=False, analysis_only=False)
class _SwapBuiltins(FunctionPass):
    _name = "tokendraw_swap_builtins"

    def __init__(self) -> None:  # it is abstract in the base class
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            for assignment in block.find_insts(ir.Assign):
                for builtin, ours in BUILTINS:
                    if (
                        isinstance(loaded := assignment.value, ir.Global)
                        and loaded.value is builtin
                    ):
                        loaded.name, loaded.value = ours.__name__, ours
        return True


# Left out are closures, `with`, `raise`, `literally`, pruning by type, and freeing what was made.
_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    _SwapBuiltins,
    untyped_passes.GenericRewrites,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class _Pipeline(compiler.CompilerBase):
    """For an entry point, and for all that it calls."""

    def define_pipelines(self) -> list[PassManager]:
        self.state.type_annotation = None
        manager = PassManager("tokendraw")
        for step in _PASSES:
            manager.add_pass(step, step.name())
        manager.finalize()
        return [manager]


class _Inner(JITCodeLibrary):
    """One function's IR. The entry point links it, and each function under it, once."""

    def __init__(self, codegen: Any, name: str, attribute: str | None) -> None:
        super().__init__(codegen, name)
        self._attribute = attribute

    def add_ir_module(self, module: Any) -> None:
        if self._attribute:
            own = next(function for function in module.functions if not function.is_declaration)
            own.attributes.add(self._attribute)
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        self._finalized = True


def inner_function(function: Callable[..., Any], attribute: str | None = None) -> Any:
    """A function for compiled code to call. It is typed once for each set of argument types."""

    @wraps(function)
    def typer(typing: Any, *arguments: Any) -> Any:
        context, flags = cpu_target.target_context, compiler.Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.nrt = True
        flags.error_model = "numpy"
        library = _Inner(context.codegen(), function.__qualname__, attribute)
        result = compiler.compile_extra(
            typing, context, function, arguments, None, flags, {}, library, _Pipeline
        )
        # A callee has passed on its own callees. Each comes after its callers, or is not linked.
        libraries = [library, *library._linking_libraries]

        def emit(context: Any, builder: Any, call: Any, values: Any) -> Any:
            context.add_linking_libs(libraries)
            return context.call_internal_no_propagate(builder, result.fndesc, call, values)[1]

        return result.signature, emit

    # numba matches a call's arguments to these parameters, less the first.
    typing = Parameter("_typing", Parameter.POSITIONAL_OR_KEYWORD)
    typer.__signature__ = Signature([typing, *signature(function).parameters.values()])  # type: ignore[attr-defined]
    return intrinsic(typer)


class _Cache(FunctionCache):
    def load_overload(self, signature: Any, context: Any) -> Any:
        """numba would first import all that it can compile, and SciPy. Loading needs none of it."""
        rtsys.initialize(context)
        return self._load_overload(signature, context)


@contextmanager
def _without_collections() -> Iterator[None]:
    """The compiler makes millions of objects, and each full collection walks all of torch's too."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_collections()
def entry_point(
    decorator: Any, function: Callable[..., Any], signature: Any, **options: Any
) -> Any:
    """What `decorator(signature, **options)(function)` gives, for `numba.njit` or `numba.cfunc`."""
    disk = _Cache(function) if options.pop("cache", False) else NullCache()
    compiled: Any
    if decorator is numba.cfunc:
        compiled = CFunc(function, (signature.args, signature.return_type), {}, options, _Pipeline)
        compiled._cache = disk
        compiled.compile()
    else:
        compiled = decorator(pipeline_class=_Pipeline, **options)(function)
        compiled._cache = disk
        compiled.compile(signature)
        compiled.disable_compile()
    return compiled
