"""The V1 patch, on the installed vLLM's own runner."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

import tokendraw
from tokendraw.integrations.vllm.v1_runner import patch
from tokendraw.interface.generator import SeededGenerator


def test_after_rejected_drafts_a_pass_with_none_draws_at_the_true_position():
    stock = pytest.importorskip("vllm.v1.worker.gpu_model_runner")
    from vllm.v1.sample.logits_processor import LogitsProcessors

    runner_class = type("Runner", (stock.GPUModelRunner,), {})
    module = SimpleNamespace(GPUModelRunner=runner_class, Sampler=stock.Sampler)
    patch(module)
    # Async scheduling has counted two drafts as accepted, and the device knows better.
    metadata = stock.SamplingMetadata(
        temperature=torch.ones(1), all_greedy=False, all_random=True, top_p=None, top_k=None,
        generators={0: SeededGenerator(5, step=14)}, max_num_logprobs=None, no_penalties=True,
        prompt_token_ids=None, frequency_penalties=None, presence_penalties=None,
        repetition_penalties=None, output_token_ids=[], allowed_token_ids_mask=None,
        bad_words_token_ids={}, logitsprocs=LogitsProcessors(),
    )  # fmt: skip
    runner = object.__new__(runner_class)
    vars(runner).update(
        sampler=module.Sampler(), speculative_config=object(),
        input_batch=MagicMock(sampling_metadata=metadata),
        seq_lens=torch.tensor([12, 0], dtype=torch.int32),
    )  # fmt: skip
    logits = torch.zeros(1, 512)
    true, high = (tokendraw.sample(logits, seed=5, step=s, backend="reference") for s in (12, 14))
    assert int(runner._sample(logits, None).sampled_token_ids) == true.tokens != high.tokens
