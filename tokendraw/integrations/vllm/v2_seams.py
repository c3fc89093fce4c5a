"""What the plugin relies on in the V2 runner of vLLM 0.32 to 0.35."""

from ..seams import Seam

_BUILT = "the runner builds its sampler in another way"
_SKIPPED = "sampling may have a step that tokendraw would skip"

_SAMPLER = "vllm/v1/worker/gpu/sample/sampler.py:Sampler"
_STATES = "vllm/v1/worker/gpu/sample/states.py:SamplingStates"

V2 = (
    Seam(
        "vllm/v1/worker/gpu/model_runner.py:GPUModelRunner",
        _BUILT,
        has=(
            "self.sampler = Sampler(...)",
            "self.sampler = GPUWatermarkSampler(...)",
            "self.rejection_sampler = RejectionSampler(self.sampler, self.speculative_config, ...)",
        ),
    ),
    Seam(f"{_SAMPLER}.__init__", _BUILT, parameters="self vllm_config"),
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
    Seam(
        "vllm/v1/worker/gpu/spec_decode/rejection_sampler.py:RejectionSampler._verify",
        "drafts are verified in another way",
        has=(
            "processed_logits = self.sampler.apply_sampling_params(logits, expanded_idx_mapping, "
            "idx_mapping, idx_mapping_np, pos, draft_sampled, expanded_local_pos, "
            "seq_lens_upper_bound_np)",
            "sampled, num_sampled = rejection_sample(processed_logits, ...)",
            "return processed_logits, sampled, num_sampled",
        ),
    ),
)
