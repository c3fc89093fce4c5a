"""What the plugin relies on in the V2 runner of vLLM 0.32 to 0.35."""

from ..seams import Seam

_BUILT = "the runner builds its sampler in another way"
_SKIPPED = "sampling may have a step that tokendraw would skip"
_EDITED = "an edit that tokendraw makes in vLLM's place may mean something else"
_REPORTED = "logprobs or masks may mean something else"
_VERIFIED = "drafts are verified in another way"

_GPU = "vllm/v1/worker/gpu"
_RUNNER = f"{_GPU}/model_runner.py:GPUModelRunner"
_VERIFIER = f"{_GPU}/spec_decode/rejection_sampler.py:RejectionSampler"
_SAMPLER = f"{_GPU}/sample/sampler.py:Sampler"
_STATES = f"{_GPU}/sample/states.py:SamplingStates"

V2 = (
    Seam(
        _RUNNER,
        _BUILT,
        has=(
            "self.sampler = Sampler(...)",
            "self.sampler = GPUWatermarkSampler(...)",
            "self.rejection_sampler = RejectionSampler(self.sampler, self.speculative_config, ...)",
        ),
    ),
    Seam(
        f"{_RUNNER}.profile_run",
        "memory is profiled in another way",
        has=("self._dummy_sampler_run(sample_hidden_states)",),
    ),
    Seam(
        f"{_RUNNER}.add_requests",
        "a request's tokens arrive in another way",
        has=(
            "self.req_states.add_request(..., all_token_ids=new_req_data.prefill_token_ids)",
            "self.sampler.add_request(req_index, new_req_data.sampling_params)",
            "self.sampler.apply_staged_writes()",
        ),
    ),
    Seam(
        f"{_RUNNER}.sample_tokens",
        "other tokens than the sampler's may be appended",
        has=(
            "sampler_output, num_sampled, num_rejected = "
            "self.sample(hidden_states, input_batch, grammar_output)",
            "self.postprocess_sampled(input_batch.idx_mapping, sampler_output.sampled_token_ids, "
            "num_sampled, num_rejected, ...)",
        ),
    ),
    Seam(
        f"{_GPU}/input_batch.py:_get_num_sampled_and_rejected_kernel",
        "an unfinished prefill is told in another way",
        digests="dbea047f",
    ),
    Seam(f"{_SAMPLER}.__init__", _BUILT, digests="32163ebc 7b4817d0"),
    *(
        Seam(f"{_GPU}/sample/{place}", cause, digests=digests)
        for place, cause, digests in (
            ("penalties.py:PenaltiesState.add_request", _EDITED, "549d7627"),
            ("penalties.py:_penalties_kernel", _EDITED, "6a290d17 31dfb657 7072f8b3"),
            ("logit_bias.py:LogitBiasState.add_request", _EDITED, "bff4c1d9"),
            ("logit_bias.py:_bias_kernel", _EDITED, "03bb00cd"),
            ("bad_words.py:BadWordsState.add_request", _EDITED, "9bd32425"),
            ("bad_words.py:_bad_words_kernel", _EDITED, "675cf73e"),
            ("thinking_budget.py:ThinkingBudgetState.add_request", _EDITED, "7b445e2c"),
            ("thinking_budget.py:_thinking_budget_kernel", _EDITED, "15d99df6"),
            ("logprob.py:compute_topk_scores", _REPORTED, "f952f410"),
            ("logprob.py:_ranks_kernel", _REPORTED, "4c7cbca1"),
            ("output.py:SamplerOutput", _REPORTED, "6f04844e 057c3c50"),
            ("output.py:SamplingMaskTensors.tolists", _REPORTED, "3604ce8a"),
        )
    ),
    Seam(f"{_SAMPLER}.__call__", "the sampler is called in another way", digests="08a336f8"),
    Seam(
        f"{_SAMPLER}.add_request",
        "a request's edits are noted in another way",
        digests="79851b48 e2a293d2",
    ),
    Seam(f"{_SAMPLER}.apply_sampling_params", _SKIPPED, digests="1de3df8a"),
    Seam(f"{_SAMPLER}.sample", _SKIPPED, digests="9c295238 baa11466"),
    Seam(f"{_SAMPLER}._sample_random", _SKIPPED, digests="fcec263f cca6db06"),
    Seam(
        f"{_STATES}.add_request",
        "requests may have a setting that tokendraw would skip",
        digests="2aaef650",
    ),
    Seam(
        f"{_STATES}.__init__",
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
        "vllm/v1/watermarking/gpu_sampler.py:GPUWatermarkSampler",
        "the watermark is applied in another way",
        has=(
            "class GPUWatermarkSampler(Sampler): ...",
            "super().add_request(req_idx, sampling_params)",
            "return super()._sample_random(...)",
            "enabled = self.watermarking.np[idx_mapping_np] & "
            "(self.sampling_states.temperature.np[idx_mapping_np] != 0)",
        ),
    ),
    Seam(f"{_VERIFIER}.__call__", _VERIFIED, digests="32e5b153 252d0e74"),
    Seam(f"{_VERIFIER}._verify", _VERIFIED, digests="72b479e6 ce0ec993 2ee2d05b"),
    Seam(f"{_VERIFIER}._verify_in_chunks", _VERIFIED, digests="d193b3c5 0a6acf2c"),
    Seam(f"{_VERIFIER}._get_logprobs_tensors", _REPORTED, digests="f1f1cb57 58660176"),
    Seam(
        f"{_GPU}/spec_decode/rejection_sampler.py:_gather_draft_sampled_kernel",
        _VERIFIED,
        digests="bcf39616",
    ),
)

WEIGHT_UPDATES = "reload_weights", "update_weights", "finish_weight_update"
SCREEN = (  # what only the screen relies on
    Seam(
        f"{_RUNNER}.sample", "the logits may have another use", digests="58fef9f5 49e3c7e0 609327f2"
    ),
    *(
        Seam(f"vllm/v1/worker/gpu_worker.py:Worker.{name}", "weights are updated in another way")
        for name in WEIGHT_UPDATES
    ),
)
