"""Stands in for `sgl_kernel`, so that SGLang's Python source runs without its compiled library.

Every name in it and in its submodules can be imported, and raises if it is called. So whatever
runs is SGLang's own torch or Triton code.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

__path__: list[str] = []


def __getattr__(name: str) -> Callable[..., object]:
    if name.startswith("__"):
        raise AttributeError(name)
    if name == "is_arch_support_pdl":  # a question, which Triton attention asks
        return lambda: False

    def absent(*args: object, **kwargs: object) -> None:
        raise NotImplementedError(f"sgl_kernel's {name} is not installed")

    return absent


class _Submodules:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name.startswith("sgl_kernel.") and name != "sgl_kernel.scalar_type":  # SGLang has a copy
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        module.__getattr__ = __getattr__


sys.meta_path.append(_Submodules())

# Every Llama on CUDA imports this kernel, which needs the CuTe DSL and runs on Blackwell alone.
_dual_gemm = ModuleType("sglang.kernels.ops.gemm.cutedsl_dual_gemm")
vars(_dual_gemm).update(
    MAX_DUAL_GEMM_DECODE_TOKENS=0,
    DualGemmQuantMode=SimpleNamespace(UNQUANT=None),
    can_use_dual_gemm=lambda *_: False,
)
sys.modules[_dual_gemm.__name__] = _dual_gemm
