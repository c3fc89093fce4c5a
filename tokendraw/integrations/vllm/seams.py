"""What the plugin relies on in vLLM 0.32 and 0.33, and in vllm-gaudi."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Seam:
    """A fact about one place in a package's source.

    Attributes:
        place: A file within the package, and after a colon a dotted path to a class or function.
        cause: What it means if the fact no longer holds.
        has: Fragments that the code must contain, as `ast.unparse` writes them.
        only: For code that the plugin stands in for: all the attributes and functions that it may
            use. Anything new there would be skipped.
        parameters: The first ones of a function that the plugin overrides or calls by position.
    """

    place: str
    cause: str
    has: tuple[str, ...] = ()
    only: str = ""
    parameters: str = ""


_SKIPPED = "sampling has a step that tokendraw would skip"
_CALLED = "the sampler is called in another way"
_BUILT = "the runner builds its sampler in another way"
_GENERATOR = "seeded requests get their generator in another way"
_POSITION = "a token's position is kept in another way"
_VERIFIED = "drafts are verified in another way"

_V1_RUNNER = "v1/worker/gpu_model_runner.py:GPUModelRunner"
_V1_SAMPLER = "v1/sample/sampler.py:Sampler"
_V1_REJECTION = "v1/sample/rejection_sampler.py:RejectionSampler"
_V2_RUNNER = "v1/worker/gpu/model_runner.py:GPUModelRunner"
_V2_SAMPLER = "v1/worker/gpu/sample/sampler.py:Sampler"
_V2_STATES = "v1/worker/gpu/sample/states.py:SamplingStates"
_V2_ROWS = (
    "self logits expanded_idx_mapping idx_mapping idx_mapping_np pos input_ids "
    "expanded_local_pos seq_lens_upper_bound_np"
)
_GAUDI_RUNNER = "v1/worker/hpu_model_runner.py:HPUModelRunner"


def _request_seams(runner: str) -> tuple[Seam, ...]:
    place = f"{runner}._update_states"
    made = (
        "generator = torch.Generator(device=self.device)",
        "generator.manual_seed(sampling_params.seed)",
        "generator=generator",
    )
    placed = (
        "self.requests[req_id] =",
        "num_computed_tokens=new_req_data.num_computed_tokens",
        "req_state.num_computed_tokens = num_computed_tokens",
        "scheduler_output.num_scheduled_tokens",
    )
    kept = ("self.is_pooling_model =", "self.vllm_config =", "self.device =")
    return (
        Seam(f"{runner}.__init__", _BUILT, has=kept),
        Seam(place, _GENERATOR, has=made, parameters="self scheduler_output"),
        Seam(place, _POSITION, has=placed),
    )


VLLM = (
    Seam(
        f"{_V1_RUNNER}.__init__",
        _BUILT,
        has=(
            "self.sampler = Sampler(",
            "self.rejection_sampler = RejectionSampler(self.sampler, self.speculative_config",
        ),
    ),
    *_request_seams(_V1_RUNNER),
    Seam(
        f"{_V1_RUNNER}._bookkeeping_sync",
        "a discarded sample's generator is rewound in another way",
        has=("gen.set_offset(gen.get_offset() - 4)",),
    ),
    Seam(f"{_V1_RUNNER}._prepare_inputs", _POSITION, has=("self.seq_lens[:num_reqs] = ",)),
    Seam(
        f"{_V1_SAMPLER}.forward",
        _CALLED,
        has=("= self.sample(logits, sampling_metadata)", "logits = self.apply_logits_processors("),
    ),
    Seam(
        f"{_V1_SAMPLER}.sample",
        _SKIPPED,
        parameters="self logits sampling_metadata logprobs_mode_override",
        only="""all_greedy all_random apply apply_temperature argmax_invariant compute_logprobs
        generators greedy_sample logitsprocs logprob_token_ids logprobs_mode max_num_logprobs
        temperature top_k top_p topk_topp_sampler where""",
    ),
    Seam(
        "v1/sample/logits_processor/builtin.py:MinPLogitsProcessor.apply",
        "min-p is kept in another way",
        has=("if not self.min_p_count:", "(self.min_p)"),
    ),
    Seam(
        f"{_V1_REJECTION}.forward",
        _VERIFIED,
        parameters="self metadata draft_probs logits sampling_metadata",
        has=(
            "= self.sampler(logits=bonus_logits",
            "= self.apply_logits_processors(target_logits, sampling_metadata, metadata)",
            "self._get_logprobs_tensors(sampling_metadata.max_num_logprobs, metadata, logits, "
            "target_logits if self.is_processed_logprobs_mode",
        ),
    ),
    Seam(
        _V2_RUNNER,
        _BUILT,
        has=(
            "self.sampler = Sampler(",
            "self.sampler = GPUWatermarkSampler(",
            "self.rejection_sampler = RejectionSampler(self.sampler, self.speculative_config",
        ),
    ),
    Seam(f"{_V2_SAMPLER}.__init__", _BUILT, parameters="self vllm_config"),
    Seam(
        f"{_V2_SAMPLER}.__call__",
        _CALLED,
        has=(
            "processed_logits = self.sample(",
            "pos = input_batch.positions[input_batch.logits_indices]",
            "SamplingMaskTensors.from_logits(processed_logits",
        ),
    ),
    Seam(
        f"{_V2_SAMPLER}.add_request",
        "a request's edits are noted in another way",
        has=(
            "needs_processing = self.sampling_states.add_request(",
            "self.needs_logits_processing[req_idx] = needs_processing",
        ),
    ),
    Seam(
        f"{_V2_SAMPLER}.apply_sampling_params",
        _SKIPPED,
        parameters=f"{_V2_ROWS} skip_top_k_top_p",
        has=("if not np.any(self.needs_logits_processing[idx_mapping_np]):",),
        only="""LogitsContext any apply apply_min_p apply_temperature apply_top_k_top_p copy_
        empty_like float32 logits_processors needs_logits_processing sampling_states
        thinking_budget_state""",
    ),
    Seam(
        f"{_V2_SAMPLER}.sample",
        _SKIPPED,
        parameters=f"{_V2_ROWS} return_logprobs",
        only="""_sample_random any_explicit_seed any_greedy apply_sampling_params get_top_k_top_p
        logprobs_mode sampling_states shape use_flashinfer use_xpu_sampler""",
    ),
    Seam(
        f"{_V2_SAMPLER}._sample_random",
        _SKIPPED,
        only="""apply_top_k_top_p flashinfer_sample gpu gumbel_sample int64 sampling_states seeds
        temperature to use_flashinfer use_fp64_gumbel xpu_sample""",
    ),
    Seam(
        f"{_V2_STATES}.add_request",
        "requests have a setting that tokendraw would skip",
        only="""logprobs min_p np num_logprobs randint random seed seeds seeds_set temperature top_k
        top_p vocab_size""",
    ),
    Seam(
        f"{_V2_STATES}.__init__",
        "the settings are kept in other tensors",
        has=tuple(
            f"self.{name} = UvaBackedTensor(max_num_reqs, dtype=torch.{dtype})"
            for name, dtype in (
                ("temperature", "float32"),
                ("top_k", "int32"),
                ("top_p", "float32"),
                ("min_p", "float32"),
                ("seeds", "int64"),
            )
        ),
    ),
    Seam(
        "v1/watermarking/gpu_sampler.py:GPUWatermarkSampler",
        "the watermark is applied in another way",
        has=(
            "class GPUWatermarkSampler(Sampler):",
            "super().add_request(",
            "def _sample_random(",
            "enabled = self.watermarking.np[idx_mapping_np] & "
            "(self.sampling_states.temperature.np[idx_mapping_np] != 0)",
        ),
    ),
    Seam(
        "v1/worker/gpu/spec_decode/rejection_sampler.py:RejectionSampler._verify",
        _VERIFIED,
        has=(
            "processed_logits = self.sampler.apply_sampling_params(logits, expanded_idx_mapping, "
            "idx_mapping, idx_mapping_np, pos, draft_sampled, expanded_local_pos, "
            "seq_lens_upper_bound_np)",
            "rejection_sample(processed_logits",
            "return (processed_logits, ",
        ),
    ),
)

_STOCK_REJECTION = (
    "vllm-gaudi no longer replaces vLLM's rejection sampler, which would meet a CPU generator"
)
GAUDI = (
    Seam(f"{_GAUDI_RUNNER}.__init__", _BUILT, has=("self.sampler = Sampler(",)),
    Seam(
        "v1/worker/hpu_model_runner.py",
        _BUILT,
        has=("from vllm.v1.sample.sampler import Sampler\n",),
    ),
    *_request_seams(_GAUDI_RUNNER),
    Seam(f"{_GAUDI_RUNNER}._run_sampling", _CALLED, has=("self.sampler(logits=",)),
    Seam(
        "v1/worker/hpu_input_batch.py:InputBatch.make_selective_sampling_metadata",
        "the sampler gets the generators in another way",
        has=("generators={i: self.generators[req_idx] for ",),
    ),
    Seam(
        "v1/sample/hpu_rejection_sampler.py",
        _STOCK_REJECTION,
        has=("\nrejection_sampler.rejection_sample = rejection_sample",),
    ),
    Seam(
        "__init__.py:register_ops",
        _STOCK_REJECTION,
        has=("import vllm_gaudi.v1.sample.hpu_rejection_sampler",),
    ),
)
