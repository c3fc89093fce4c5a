"""The list of kernels that a config can launch. Warm-up and dispatch both go by it."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple, get_type_hints

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from ....interface.config import SamplerConfig, dtype_name
from ..kernels.admit import admit_kernel
from ..kernels.base.arguments import LOGITS, VECTORS
from ..kernels.base.spec import THREADS, Spec
from ..kernels.base.switch import PTX
from ..kernels.commit import commit_kernel
from ..kernels.draw import draw_kernel
from ..kernels.find_masks import list_ids_kernel, pack_finite_kernel
from ..kernels.prepare import prepare_kernel
from ..kernels.self_test import self_test_kernel
from ..kernels.slices.lists import join_kernel, likeliest_kernel, narrow_kernel
from ..kernels.slices.logprobs import describe_kernel, report_kernel
from ..kernels.slices.race import race_kernel
from ..kernels.slices.reading import scan_kernel
from ..kernels.slices.search import cut_ties_kernel, tally_kernel
from ..kernels.slices.totals import keys_of_kernel, weigh_kernel
from ..kernels.verify import accept_kernel, weigh_drafts_kernel
from .fingerprint import fingerprint

KERNELS = {
    "draw": draw_kernel,
    "prepare": prepare_kernel,
    "weigh_drafts": weigh_drafts_kernel,
    "accept": accept_kernel,
    "admit": admit_kernel,
    "commit": commit_kernel,
    "pack_finite": pack_finite_kernel,
    "list_ids": list_ids_kernel,
    "self_test": self_test_kernel,
    "slice_scan": scan_kernel,
    "slice_likeliest": likeliest_kernel,
    "slice_join": join_kernel,
    "slice_narrow": narrow_kernel,
    "slice_tally": tally_kernel,
    "slice_cut_ties": cut_ties_kernel,
    "slice_weigh": weigh_kernel,
    "slice_keys_of": keys_of_kernel,
    "slice_race": race_kernel,
    "slice_describe": describe_kernel,
    "slice_report": report_kernel,
}
POINTERS = {torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32"}
_ALWAYS_PASSED = ("logits", "rows", "scratch", "results")  # fewer arguments launch sooner
_WAITING = ("draw", "prepare")  # they call `gdc_wait` before they touch memory
_REGISTERS = 128  # 65,536 / (2 * 256 threads), so that two programs share a multiprocessor


class _Source(ASTSource):
    def hash(self) -> str:
        """Triton's own key misses classes, and in 3.6 it varies with the order of compiling."""
        given = self.name, self.signature, self.constants, self.attrs
        return hashlib.sha256(f"{given}{fingerprint()}".encode()).hexdigest()


class _NotCached(Exception):
    pass


class _Lookup(_Source):
    def make_ir(self, *arguments: Any) -> None:
        raise _NotCached


@cache
def field_types(record: Any) -> list[tuple[str, ...]]:
    """For each field of an argument tuple: its Triton type, and then any promise about it."""
    return [hint.__metadata__ for hint in get_type_hints(record, include_extras=True).values()]


@dataclass(frozen=True)
class Variant:
    kernel: str
    spec: Spec = Spec()  # noqa: RUF009  (it is frozen)
    dtype: torch.dtype | None = None
    bulk: bool = False  # for batches of at least `spec.bulk_rows`

    def __str__(self) -> str:
        if self.dtype is None:
            return self.kernel
        layout = "aligned" if self.spec.aligned else "strided"
        return f"{self.kernel}[{dtype_name(self.dtype)}, {layout}{', bulk' * self.bulk}]"

    @property
    def function(self) -> Any:
        return KERNELS[self.kernel]

    @property
    def records(self) -> dict[str, Any]:
        """The class of each run-time argument that this variant takes; None for one it does not."""
        annotations = self.function.fn.__annotations__
        records = {
            name: kind for name, kind in annotations.items() if name not in ("SPEC", "return")
        }
        if self.kernel == "draw" and not self.spec.featured:
            return {name: records[name] if name in _ALWAYS_PASSED else None for name in records}
        return records | {"unused": None} if "unused" in records else records

    def options(self, spec: Spec, target: GPUTarget) -> dict[str, Any]:
        options = {
            "num_warps": THREADS // target.warp_size,
            "num_stages": 1,  # the loops fetch ahead by hand, so the pipeliner would only take time
            "sanitize_overflow": False,  # code that is dropped again, except in a debug build
            "enable_fp_fusion": False,  # it would round otherwise than the reference does
        }
        if target.backend == "cuda":
            options["maxnreg"] = _REGISTERS
            options["launch_pdl"] = spec.hopper and self.kernel in _WAITING
        return options

    def compile(self, target: GPUTarget, ptx: bool = True) -> CompiledKernel:
        """Compile, or load from Triton's cache. This needs no GPU."""
        return self._compile(self.source(target, ptx), target)

    def cached(self, target: GPUTarget, ptx: bool) -> CompiledKernel | None:
        try:
            return self._compile(self.source(target, ptx, _Lookup), target)
        except _NotCached:
            return None

    def source(self, target: GPUTarget, ptx: bool, kind: type[_Source] = _Source) -> _Source:
        ptx &= target.backend == "cuda"
        spec = replace(self.spec, ptx=ptx, hopper=ptx and target.arch >= 90)
        signature: dict[str, Any] = {}
        constants: dict[str, Any] = {"SPEC": spec}
        promises = {}
        for place, (name, record) in enumerate(self.records.items()):
            if record is None:
                signature[name], constants[name] = "constexpr", None
                continue
            types = field_types(record)
            logits = POINTERS.get(self.dtype or torch.float32)
            signature[name] = record._make(logits if own == LOGITS else own for own, *_ in types)
            for field, marks in enumerate(types):
                if VECTORS in marks or (LOGITS in marks and self.spec.aligned and place == 0):
                    promises[place, field] = [["tt.divisibility", 16]]
        return kind(self.function, signature | {"SPEC": "constexpr"}, constants, promises)

    def _compile(self, source: _Source, target: GPUTarget) -> CompiledKernel:
        spec = source.constants[len(self.records),]
        earlier = PTX.set(spec.ptx)
        try:
            return triton.compile(source, target, self.options(spec, target))
        finally:
            PTX.reset(earlier)


SELF_TEST = Variant("self_test")


class Key(NamedTuple):
    """How dispatch asks for a variant."""

    kernel: str
    dtype: torch.dtype | None = None
    aligned: bool = False
    bulk: bool = False


def commit_variant(history: bool, penalties: bool) -> Variant:
    return Variant("commit", Spec(history=history, penalties=penalties))


def variants(config: SamplerConfig, spec: Spec | None = None) -> Mapping[Key, Variant]:
    spec = spec or Spec.of(config)
    return _variants(spec, tuple(config.dtypes), config.max_rows >= spec.bulk_rows)


def _tile(spec: Spec, dtype: torch.dtype, aligned: bool) -> int:
    """What has a bulk variant for its large batches can spread its small ones more thinly."""
    has_bulk = spec.bulk_tile and aligned and dtype.itemsize == 2
    return min(spec.tile, 64) if has_bulk else spec.tile


@lru_cache
def _variants(spec: Spec, dtypes: tuple[torch.dtype, ...], bulk: bool) -> Mapping[Key, Variant]:
    layouts = [(dtype, aligned) for dtype in dtypes for aligned in (True, False)]
    found = [
        Variant("draw", replace(spec, aligned=aligned, tile=_tile(spec, dtype, aligned)), dtype)
        for dtype, aligned in layouts
    ]
    if bulk and spec.bulk_tile:
        larger = replace(spec, aligned=True, tile=spec.bulk_tile)
        found += [
            Variant("draw", larger, dtype, bulk=True) for dtype in dtypes if dtype.itemsize == 2
        ]
    found += [Variant("admit"), commit_variant(spec.history, spec.penalties)]
    if spec.prepared:
        found.append(
            Variant("prepare", replace(spec, capacity=0, mode="", entropy=False, masks=False))
        )
    if spec.speculation:
        found.append(Variant("accept"))
    if spec.rejection:
        found += [
            Variant("weigh_drafts", Spec(aligned=aligned, ragged=spec.ragged), dtype)
            for dtype, aligned in layouts
        ]
    if spec.masks:
        found += [Variant("list_ids"), *(Variant("pack_finite", dtype=d) for d in dtypes)]
    return {Key(v.kernel, v.dtype, v.spec.aligned, v.bulk): v for v in found}
