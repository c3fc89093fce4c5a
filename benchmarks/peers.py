"""The peers' routes from logits to tokens, with the code that `pack_peers.py` packs.

Each builder returns {name: function(input's index)}. vLLM gets a seed for each request, and
FlashInfer one for the whole batch.
"""

import contextlib
import sys
from collections import namedtuple
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice
from workload import DRAFTS, PROMPT, WATERMARK_KEY, Workload

Routes = dict[str, Callable[[int], object]]


@cache
def _stand_in_for_vllm_engine() -> None:
    """The packed sampling files import a few names from the rest of the engine."""
    platform = MagicMock(
        **{
            f"is_{kind}.return_value": kind.startswith("cuda")
            for kind in ("cuda", "cuda_alike", "rocm", "cpu", "xpu")
        }
    )
    platform.is_cuda_alike = lambda: True
    units = torch.cuda.get_device_properties(0).multi_processor_count
    logprobs = "logprob_token_ids logprobs selected_token_ranks cu_num_generated_tokens"
    modules: dict[str, dict[str, Any]] = {
        "envs": {},
        "platforms": {"current_platform": platform},
        "triton_utils": {"tl": tl, "triton": triton, "tldevice": libdevice, "HAS_TRITON": True},
        "utils.gpu_sync_debug": {"gpu_sync_allowed": contextlib.nullcontext},
        "utils.platform_utils": {"num_compute_units": lambda *_: units},
        "utils.torch_utils": {"async_tensor_h2d": None},
        "sampling_params": {"SamplingParams": object, "MAX_LOGPROB_TOKEN_IDS": 128},
        "v1.outputs": {
            "LogprobsTensors": namedtuple(
                "LogprobsTensors",
                f"{logprobs} cu_num_generated_tokens_tensor",
                defaults=(None, None),
            ),
            "SamplingMaskLists": object,
        },
        "distributed.parallel_state": {"get_tp_group": None},
        "v1.worker.gpu.input_batch": {"InputBatch": object},
        "v1.worker.gpu.sample.batch_shard": {
            f"shard_{name}": None for name in ("owner", "owners", "row", "rows")
        },
        "v1.worker.gpu.buffer_utils": {"UvaBackedTensor": object, "StagedWriteTensor": object},
        "v1.worker.gpu.sample.logits_processor.interface": dict.fromkeys(
            ("LogitsContext", "LogitsProcessor", "LogitsProcRequestState"), object
        ),
    }
    for name, members in modules.items():
        module = sys.modules[f"vllm.{name}"] = ModuleType(f"vllm.{name}")
        vars(module).update(members)


def _integers(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.int32, device="cuda")


class Vllm:
    """The order of calls in vLLM 0.35's GPU runner when any request has a seed."""

    def __init__(self, work: Workload) -> None:
        _stand_in_for_vllm_engine()
        self.work, requests = work, len(work.params)
        each = DRAFTS + 1 if work.speculative else 1
        self.seeds = torch.arange(requests, device="cuda")
        self.slots = self.seeds.repeat_interleave(each)
        self.depths = torch.arange(each, device="cuda", dtype=torch.int32).repeat(requests)
        self.positions = self.depths.long() + work.history_length - 1
        self.temperature = torch.tensor([p.temperature for p in work.params], device="cuda")
        self.min_p = work.column("min_p")
        self.top_k, self.top_p = (
            None if column is None else column[self.slots]
            for column in (work.column("top_k", torch.int32), work.column("top_p"))
        )
        self.top_p_only = any(p.top_p < 1 and not p.top_k for p in work.params)
        self.scaled = any(p.temperature not in (0, 1) for p in work.params)
        self.history = work.history.int().cuda()
        self.prompt_lengths = _integers(requests) + PROMPT
        self.lengths = _integers(requests) + work.history_length
        self.edits = self._edits() if work.params[0].logit_bias else None

    def _edits(self) -> Callable[[Tensor], None]:
        from vllm.v1.worker.gpu.sample.logit_bias import apply_logit_bias
        from vllm.v1.worker.gpu.sample.penalties import apply_penalties, bincount

        work, requests = self.work, len(self.work.params)
        seen, counts = _integers(requests, -(-work.vocab // 32)), _integers(requests, work.vocab)
        bincount(
            self.seeds,
            self.history,
            self.prompt_lengths,
            self.lengths,
            seen,
            counts,
            work.history_length,
        )
        penalties = [
            work.column(f"{name}_penalty") for name in ("repetition", "frequency", "presence")
        ]
        none, ids, stops = _integers(requests), _integers(requests, 1024), _integers(requests, 128)
        biases, sizes = torch.zeros(requests, 1024, device="cuda"), _integers(requests)
        for slot, params in enumerate(work.params):
            bias = params.logit_bias or {}
            ids[slot, : len(bias)], sizes[slot] = torch.tensor(list(bias)), len(bias)
            biases[slot, : len(bias)] = torch.tensor(list(bias.values()))

        def apply(logits: Tensor) -> None:
            apply_logit_bias(
                logits,
                self.slots,
                self.positions,
                none,
                ids,
                sizes,
                ids,
                biases,
                none,
                none,
                none,
                stops,
            )
            apply_penalties(logits, self.slots, none, self.depths, *penalties, seen, counts)

        return apply

    def process(self, logits: Tensor) -> Tensor:
        from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton
        from vllm.v1.worker.gpu.sample.gumbel import apply_temperature
        from vllm.v1.worker.gpu.sample.min_p import apply_min_p

        if not self.scaled and self.edits is None:
            return logits
        logits = logits.to(torch.float32, copy=True)
        if self.edits is not None:
            self.edits(logits)
        if self.scaled:
            apply_temperature(logits, self.slots, self.temperature)
        if self.min_p is not None:
            apply_min_p(logits, self.slots, self.min_p)
        return apply_top_k_top_p_triton(
            logits, self.top_k, self.top_p, has_topp_only_rows=self.top_p_only
        )

    def sampler(self) -> Callable[[int], object]:
        from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
        from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores

        def sample(index: int) -> object:
            logits = self.work.logits[index]
            tokens = gumbel_sample(
                self.process(logits),
                self.slots,
                self.temperature,
                self.seeds,
                self.positions,
                False,
                False,
            )
            return compute_topk_scores(logits, 5, tokens) if self.edits is not None else tokens

        return sample

    def watermarker(self) -> Callable[[int], object]:
        """Its contexts are gathered beforehand, which spares it several launches."""
        from vllm.v1.worker.gpu.sample.watermark import philox_gumbel_sample, repeated_context_mask

        contexts = self.history[:, -4:].contiguous()
        seeded = {
            "temperatures": self.temperature,
            "seeds": self.seeds,
            "positions": self.positions,
        }

        def sample(index: int) -> Tensor:
            logits = self.process(self.work.logits[index])
            skip = repeated_context_mask(
                self.history, self.slots, self.prompt_lengths, self.lengths, contexts, 8192
            )
            return philox_gumbel_sample(
                logits,
                contexts,
                WATERMARK_KEY,
                skip_mask=skip,
                expanded_idx_mapping=self.slots,
                **seeded,
            )

        return sample

    def verifier(self) -> Callable[[int], object]:
        from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

        work = self.work
        starts = torch.arange(len(work.params) + 1, device="cuda", dtype=torch.int32) * (DRAFTS + 1)
        inputs = [torch.nn.functional.pad(drafts, (1, 0)).flatten().int() for drafts in work.drafts]
        cache = None
        if work.draft_logits is not None:
            cache = SimpleNamespace(values=work.draft_logits, row_mapping=None)
        return lambda index: rejection_sample(
            self.process(work.logits[index]), cache, inputs[index], starts,
            self.positions, self.seeds, self.slots, self.depths, self.temperature, self.seeds,
            DRAFTS, skip_masked_vocab_blocks=self.top_k is not None,
        )  # fmt: skip


def vllm(work: Workload) -> Routes:
    peer = Vllm(work)
    build = (
        peer.verifier if work.speculative else peer.watermarker if work.watermark else peer.sampler
    )
    return {"vllm": build()}


@cache
def _cake() -> ModuleType:
    """FlashInfer finds this module by hashing 47 MB of source that the pack leaves out."""
    import flashinfer.cake_sampling as cake
    import tvm_ffi

    library = next(Path(cake.__file__).parent.glob("data/aot/cake_sampling_*/*.so"))
    module = tvm_ffi.load_module(str(library))
    cake.load_cake_sampling_module = lambda: module
    return cake


def flashinfer(work: Workload) -> Routes:
    """Every route that serves the setting, which must be the same in all rows."""
    from flashinfer import sampling as fi

    params, logits, seed = work.params[0], work.logits, {"seed": 1, "offset": 0}
    if params.temperature == 0:
        return {"torch argmax": lambda index: logits[index].argmax(-1)}
    temperature, k, p = work.column("temperature"), params.top_k, params.top_p

    def scaled(index: int) -> Tensor:
        return logits[index] / temperature[:, None]

    routes: Routes = {}
    if k:
        routes["flashinfer logits"] = lambda i: fi.top_k_top_p_sampling_from_logits(
            scaled(i), k, p, **seed
        )
        draws = {
            "probs": lambda probs: fi.top_k_top_p_sampling_from_probs(probs, k, p, **seed),
            "cake": lambda probs: _cake().top_k_top_p_sampling_from_probs(
                probs, k, p, philox_seed=1, philox_offset=0
            ),
        }
    elif p < 1:
        draws = {"probs": lambda probs: fi.top_p_sampling_from_probs(probs, p, **seed)}
    elif params.min_p:
        draws = {"probs": lambda probs: fi.min_p_sampling_from_probs(probs, params.min_p, **seed)}
    else:
        routes["flashinfer logits"] = lambda i: fi.sampling_from_logits(scaled(i), **seed)
        draws = {"probs": lambda probs: fi.sampling_from_probs(probs, **seed)}
    for name, draw in draws.items():
        routes[f"flashinfer {name}"] = lambda i, draw=draw: draw(fi.softmax(logits[i], temperature))
        routes[f"flashinfer {name}, torch softmax"] = lambda i, draw=draw: draw(
            scaled(i).softmax(-1)
        )
    return routes


@triton.jit
def _read_kernel(
    logits: tl.tensor, out: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr, POLICY: tl.constexpr
) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + place, place < size, 0.0, eviction_policy=POLICY)
    tl.store(out + tl.program_id(0), tl.max(x, 0))


def read_once(work: Workload) -> Routes:
    """The floor: a kernel that only reads the logits, at several block sizes and cache policies."""
    size = work.logits[0].numel()
    out = torch.empty(triton.cdiv(size, 2048), device="cuda")

    def route(block: int, policy: str) -> Callable[[int], object]:
        kernel = _read_kernel[(triton.cdiv(size, block),)]
        return lambda index: kernel(work.logits[index], out, size, block, policy)

    return {
        f"read {block} {policy}".strip(): route(block, policy)
        for block in (2048, 4096, 8192, 16384)
        for policy in ("", "evict_first")
    }
