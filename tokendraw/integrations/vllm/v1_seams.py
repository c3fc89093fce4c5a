"""What the plugin relies on in the V1 runners: that of vLLM up to 0.33, and vllm-gaudi's."""

from ..seams import AnyOf, Seam

_BUILT = "the runner builds its sampler in another way"
_CALLED = "the sampler is called in another way"
_POSITION = "a token's position is kept in another way"
_ROWS = "the sampler's rows are laid out in another way"
_STOCK_REJECTION = (
    "vllm-gaudi no longer replaces vLLM's rejection sampler, which would meet a CPU generator"
)


def _sampler_seams(runner_file: str, package: str) -> tuple[Seam, ...]:
    """For a runner that takes its sampler from `package`."""
    folder = package.replace(".", "/")
    return (
        Seam(runner_file, _BUILT, has=(f"from {package}.sampler import Sampler",)),
        Seam(
            f"{folder}/sampler.py:Sampler.forward",
            _CALLED,
            has=(
                "logits = self.apply_logits_processors(logits, sampling_metadata, ...)",
                "sampled, processed_logprobs = self.sample(logits, sampling_metadata)",
            ),
        ),
        Seam(
            f"{folder}/sampler.py:Sampler.sample",
            "sampling may have a step that tokendraw would skip",
            digests="7f6b8b71",
        ),
        Seam(
            f"{folder}/logits_processor/builtin.py:MinPLogitsProcessor.apply",
            "min-p is applied in another way",
            digests="6e288874",
        ),
    )


def _request_seams(runner: str) -> tuple[Seam, ...]:
    state = "CachedRequestState(..., generator=generator, num_computed_tokens=...)"
    return (
        Seam(
            f"{runner}.__init__",
            _BUILT,
            has=(
                "self.sampler = Sampler(...)",
                "self.is_pooling_model = ...",
                "self.vllm_config = vllm_config",
                "self.device = ...",
            ),
        ),
        Seam(
            f"{runner}._update_states",
            "seeded requests get their generator in another way",
            parameters="self scheduler_output",
            has=(
                "generator = torch.Generator(device=self.device)",
                "generator.manual_seed(sampling_params.seed)",
                (f"req_state = {state}", f"self.requests[req_id] = {state}"),
            ),
        ),
        Seam(
            f"{runner}._update_states",
            _POSITION,
            has=("req_state.num_computed_tokens = num_computed_tokens",),
        ),
    )


_FILE = "vllm/v1/worker/gpu_model_runner.py"
_RUNNER = f"{_FILE}:GPUModelRunner"

V1 = (
    *_sampler_seams(_FILE, "vllm.v1.sample"),
    *_request_seams(_RUNNER),
    Seam(
        f"{_RUNNER}.__init__",
        _BUILT,
        has=(
            "self.rejection_sampler = RejectionSampler(self.sampler, self.speculative_config, ...)",
        ),
    ),
    Seam(
        f"{_RUNNER}._sample",
        _CALLED,
        has=("return self.sampler(logits=logits, sampling_metadata=sampling_metadata)",),
    ),
    Seam(
        f"{_RUNNER}._bookkeeping_sync",
        "a discarded sample's generator is rewound in another way",
        has=("gen.set_offset(gen.get_offset() - 4)",),
    ),
    Seam(
        f"{_RUNNER}._prepare_inputs",
        _POSITION,
        has=(
            "self.seq_lens[:num_reqs] = "
            "self.num_computed_tokens[:num_reqs] + num_scheduled_tokens_gpu",
        ),
    ),
    Seam(
        "vllm/v1/sample/rejection_sampler.py:RejectionSampler.forward",
        "drafts are verified in another way",
        digests="095e5565 b8a5e491",
    ),
)

_GAUDI_FILE = "vllm_gaudi/v1/worker/hpu_model_runner.py"
_GAUDI_RUNNER = f"{_GAUDI_FILE}:HPUModelRunner"
_GAUDI_BATCH = "vllm_gaudi/v1/worker/hpu_input_batch.py:InputBatch"


def _gaudi_sampler_seams(package: str) -> tuple[Seam, ...]:
    builder = f"from {package}.logits_processor import build_logitsprocs"
    return *_sampler_seams(_GAUDI_FILE, package), Seam(_GAUDI_FILE, _BUILT, has=(builder,))


GAUDI: tuple[Seam | AnyOf, ...] = (
    # vllm-gaudi keeps a copy of the sampler for the releases of vLLM that have none.
    AnyOf(
        _gaudi_sampler_seams("vllm.v1.sample"),
        _gaudi_sampler_seams("vllm_gaudi.v1._vendored.sample"),
    ),
    *_request_seams(_GAUDI_RUNNER),
    Seam(
        f"{_GAUDI_RUNNER}._run_sampling",
        _CALLED,
        has=(
            "sampling_metadata = self._prepare_sampling(batch_changed, request_ids, ...)",
            "sampler_output = self.sampler(logits=..., sampling_metadata=sampling_metadata)",
        ),
    ),
    Seam(f"{_GAUDI_RUNNER}._prepare_sampling", _ROWS, digests="96584873"),
    Seam(
        f"{_GAUDI_RUNNER}.sample_tokens",
        _ROWS,
        has=(
            "self.use_structured_output = True",
            "logits_combined = logits_decode + logits_prompt",
        ),
    ),
    Seam(f"{_GAUDI_BATCH}.swap_states", _ROWS),
    Seam(f"{_GAUDI_BATCH}.refresh_sampling_metadata", _ROWS),
    Seam(
        f"{_GAUDI_BATCH}.make_selective_sampling_metadata",
        "the sampler gets the generators in another way",
        has=("return SamplingMetadata(..., generators=...)",),
    ),
    Seam(
        f"{_GAUDI_RUNNER}._compile",
        "the sampler is compiled in another way",
        has=("return torch.compile(module, **self.compile_config.get_compile_args())",),
    ),
    Seam(
        "vllm_gaudi/v1/sample/hpu_rejection_sampler.py",
        _STOCK_REJECTION,
        has=("rejection_sampler.rejection_sample = rejection_sample",),
    ),
    Seam(
        "vllm_gaudi/__init__.py:register_ops",
        _STOCK_REJECTION,
        has=("import vllm_gaudi.v1.sample.hpu_rejection_sampler",),
    ),
)

# Its verifier is not patched. A later one draws for itself, from generators that must be a card's.
GAUDI_DRAFTS = (
    Seam(
        "vllm_gaudi/v1/sample/hpu_rejection_sampler.py:rejection_sample",
        "vllm-gaudi's verifier of drafts is not greedy, and would draw without tokendraw",
        has=("assert sampling_metadata.all_greedy, ...",),
    ),
)
