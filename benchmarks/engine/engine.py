"""One vLLM engine, in a process of its own. The benchmarks call these functions there."""

import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # see `Probe.use_flashinfer`
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_DISABLE_JIT": "1",
}
MODEL = {
    "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "dtype": "bfloat16",
    "vocab_size": 151_936, "head_dim": 128, "num_key_value_heads": 8, "tie_word_embeddings": False,
}  # fmt: skip
SIZES = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
SHAPES = {"0.6B": [1024, 3072, 28, 16], "8B": [4096, 12288, 36, 32]}
BATCHES = [1, 64, 256]
PROMPT, DRAFTS = 12, 3
_llm: Any = None


class Setup(NamedTuple):
    shape: str
    drafts: bool
    plugin: bool


def prompt_of(request: int) -> list[int]:
    return [1000 + request * 7 + i for i in range(PROMPT)]


def launch(setup: Setup, batches: list[int], room: int, options: dict[str, Any]) -> float:
    """Returns its seconds. The cache has `room` tokens for each request, in whole blocks."""
    global _llm
    os.environ.update(ENVIRONMENT | dict(os.environ), TOKENDRAW_VLLM=str(int(setup.plugin)))
    # Engines that start together would race for one compiled model.
    os.environ["VLLM_CACHE_ROOT"] = os.path.join(tempfile.gettempdir(), "-".join(map(str, setup)))
    import vllm

    sizes = dict(zip(SIZES, SHAPES[setup.shape], strict=True))
    token_bytes = 4 * sizes["num_hidden_layers"] * MODEL["num_key_value_heads"] * MODEL["head_dim"]
    graphs = sorted({batch * rows for batch in batches for rows in (1, 1 + DRAFTS * setup.drafts)})
    defaults = {
        "load_format": "dummy", "skip_tokenizer_init": True, "attention_backend": "TRITON_ATTN",
        "max_model_len": 512, "max_num_seqs": max(batches), "enable_prefix_caching": False,
        "max_num_batched_tokens": max(batches) * PROMPT, "gpu_memory_utilization": 0.01,
        "kv_cache_memory_bytes": (max(batches) + 1) * room * token_bytes,
        "worker_extension_cls": "probe.Probe",
        "compilation_config": {"custom_ops": ["none"], "cudagraph_capture_sizes": graphs},
    }  # fmt: skip
    if setup.drafts:
        lookup = {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
        defaults["speculative_config"] = {
            "method": "ngram",
            "num_speculative_tokens": DRAFTS,
            **lookup,
        }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL | sizes))
        began = time.perf_counter()
        _llm = vllm.LLM(folder, **defaults | options)
        return time.perf_counter() - began


def start(setup: Setup, logits: str, peers: str, options: dict[str, Any]) -> dict[str, Any]:
    seconds = launch(setup, BATCHES, 160 if setup.drafts else 128, options)
    import vllm  # not before `launch` has set its environment

    sampler = probe("look_up_logits", logits)
    assert sampler.startswith("tokendraw") == setup.plugin, sampler
    probe("watch_sampler")
    if not setup.plugin and not setup.drafts:
        probe("use_flashinfer", peers)
    torch.cuda.empty_cache()
    return {
        "vllm": vllm.__version__,
        "start_s": seconds,
        "kept_bytes": torch.cuda.memory_allocated(),
    }


def stop() -> None:
    _llm.llm_engine.engine_core.shutdown()


def probe(method: str, *args: Any) -> Any:
    return _llm.collective_rpc(method, args=args)[0]


def admit(settings: dict[str, Any], batch: int, max_tokens: int) -> None:
    """Start the requests, and step until all of them decode."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    shared = {"max_tokens": max_tokens, "ignore_eos": True, "flat_logprobs": True}
    for i in range(batch):
        params = {"seed": i, "output_kind": RequestOutputKind.FINAL_ONLY, **shared, **settings}
        _llm.llm_engine.add_request(
            str(i), {"prompt_token_ids": prompt_of(i)}, SamplingParams(**params)
        )
    step(4)
    probe("host_time")


def step(count: int) -> None:
    for _ in range(count):
        _llm.llm_engine.step()


def take_turn(steps: int) -> float:
    """Milliseconds a step. The first ones only fill the queue of async scheduling again."""
    step(2)
    began = time.perf_counter()
    step(steps)
    seconds = time.perf_counter() - began
    torch.cuda.synchronize()  # the next engine gets an idle GPU
    return seconds / steps * 1e3


def abort(batch: int) -> dict[str, float]:
    scheduler = _llm.llm_engine.engine_core.engine_core.scheduler
    running = [request for request in scheduler.running if not request.num_preemptions]
    tokens = sum(request.num_output_tokens for request in running) / len(running)
    _llm.llm_engine.abort_request([str(i) for i in range(batch)])
    for _ in range(3):
        _llm.llm_engine.step()
    torch.cuda.empty_cache()
    return {"ran_throughout": len(running), "tokens_each": tokens, **probe("host_time")}


def profile_and_finish(steps: int) -> tuple[dict[str, Any], dict[int, Any]]:
    """The GPU's times, and each request's tokens and logprobs."""
    probe("start_profile")
    step(steps)
    return probe("stop_profile"), finish()


def finish() -> dict[int, Any]:
    outputs = {}
    while _llm.llm_engine.has_unfinished_requests():
        for done in _llm.llm_engine.step():
            output, logprobs = done.outputs[0], None
            if (flat := output.logprobs) is not None:
                logprobs = list(flat.logprobs), list(flat.ranks)[:: len(flat.ranks) // len(flat)]
            outputs[int(done.request_id)] = list(output.token_ids), logprobs
    torch.cuda.empty_cache()
    return outputs
