"""What the plugin relies on in SGLang 1.0."""

from pathlib import Path

from ..seams import Seam, check_seams, installed_source

_CHOSEN = "the sampling backend is chosen in another way"
_SKIPPED = "sampling may have a step that tokendraw would skip"
_SETTINGS = "a request's settings may mean something else"
_REPORTED = "logprobs or masks may mean something else"

_SRT = "sglang/srt"
_SAMPLER = f"{_SRT}/layers/sampler.py"
_LOGPROBS = f"{_SRT}/layers/logprob_processor.py"
_POOL = f"{_SRT}/sampling/sampling_params_pool.py:SamplingParamsPool"
_INFO = f"{_SRT}/sampling/sampling_batch_info.py"

SEAMS = (
    Seam(
        f"{_SRT}/arg_groups/pipeline.py:run_resolution_pipeline",
        _CHOSEN,
        has=("run_hook(handle_deterministic_inference, server_args)",),
    ),
    Seam(
        f"{_SRT}/arg_groups/overrides.py:declare_resolution",
        _CHOSEN,
        has=("stash.append((source, dict(fields)))",),
        parameters="server_args source",
    ),
    Seam(
        f"{_SRT}/model_executor/model_runner.py",
        _CHOSEN,
        has=(
            "from sglang.srt.layers.sampler import create_sampler",
            "self.sampler = create_sampler()",
            "self.sampling_pipeline = SamplingPipeline(..., sampler=self.sampler)",
        ),
    ),
    Seam(
        f"{_SAMPLER}:create_sampler",
        _CHOSEN,
        has=("sampler = _CUSTOM_SAMPLER_FACTORIES[backend]()",),
        parameters="backend",
    ),
    Seam(
        f"{_SRT}/managers/tp_worker.py",
        "tensor-parallel ranks may no longer share a random seed",
        has=("self.random_seed = broadcast_pyobj(...)[0]", "set_random_seed(self.random_seed)"),
    ),
    Seam(
        f"{_SRT}/sampling/sampling_pipeline.py:SamplingPipeline.sample",
        _SKIPPED,
        digests="888fb1b1",
    ),
    Seam(f"{_SAMPLER}:Sampler.forward", _SKIPPED, digests="3f255eed"),
    Seam(f"{_SAMPLER}:Sampler._sample_from_probs", _SKIPPED, digests="abbde19a"),
    Seam(
        f"{_SAMPLER}:top_k_top_p_min_p_filter_sorted_probs_torch",
        "the filters may have another order",
        digests="f15c6cf3",
    ),
    Seam(
        f"{_SAMPLER}:Sampler._sync_token_ids_across_tp",
        "ranks agree on tokens in another way",
        parameters="self batch_next_token_ids sampling_info",
    ),
    Seam(f"{_POOL}.gather", _SETTINGS, digests="bdde8083"),
    Seam(
        f"{_INFO}:SamplingFacts.from_top_ks",
        _SETTINGS,
        has=("return cls(..., all_greedy=hi <= 1)",),
    ),
    Seam(
        f"{_INFO}:SamplingBatchInfo.set_launch_state",
        _REPORTED,
        has=(
            "self.sampling_mask_top_ks = [r.sampling_params.top_k if r.return_sampling_mask else 1 "
            "for r in reqs] if mask_rows else None",
        ),
    ),
    Seam(f"{_SAMPLER}:Sampler._build_sampling_mask_output", _REPORTED, digests="7532d22c"),
    Seam(f"{_LOGPROBS}:OutputLogprobProcessor.compute_logprobs", _REPORTED, digests="069864c5"),
    Seam(
        f"{_SRT}/managers/utils.py:_async_d2h_top_logprobs",
        _REPORTED,
        has=("if torch.is_tensor(rows): return _async_d2h(rows)",),
    ),
)


def find_drift(sglang: Path | None = None) -> list[str]:
    """A sentence for each seam that has moved, in this package folder or in the installed one."""
    folder = sglang or installed_source("sglang")
    return check_seams(SEAMS, {"sglang": Path(folder)}) if folder else []
