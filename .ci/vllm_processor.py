"""A custom logits processor for V2, which the plugin must leave to vLLM."""

import torch
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor


class Ban(LogitsProcessor):
    def __init__(self, vllm_config, req_states):
        self.banned = {}

    def add_request(self, req_idx, sampling_params):
        self.banned[req_idx] = (sampling_params.extra_args or {}).get("ban")
        return self.banned[req_idx] is not None

    def apply(self, logits, ctx):
        for row, slot in enumerate(ctx.expanded_idx_mapping.tolist()):
            if self.banned.get(slot) is not None:
                logits[row, self.banned[slot]] = -torch.inf
        return logits
