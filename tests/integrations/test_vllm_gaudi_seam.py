"""Runs vllm-gaudi's own code for admitting requests and laying out rows, under the plugin.

Its modules cannot be imported without Intel's software, so the methods are taken from the source
in GAUDI_SOURCE, and run on the CPU with vLLM's own scheduler records and sampler.
"""

import ast
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

import tokendraw

pytest.importorskip("vllm")
if "GAUDI_SOURCE" not in os.environ:
    pytest.skip("needs vllm-gaudi's source in GAUDI_SOURCE", allow_module_level=True)

from vllm import SamplingParams
from vllm.v1.core.sched.output import CachedRequestData, NewRequestData, SchedulerOutput

from tokendraw.backends.gaudi import SeededGenerator
from tokendraw.integrations.vllm.v1_runner import patch_gaudi

SOURCE = Path(os.environ["GAUDI_SOURCE"])
METHODS = ("_update_states", "_generate_req_id_output_token_ids_lst", "_prepare_sampling")
LOGITS = torch.randn(1, 512, generator=torch.Generator().manual_seed(0))


def definitions(file):
    return ast.parse((SOURCE / file).read_bytes()).body


def execute(nodes, module):
    future = ast.parse("from __future__ import annotations").body
    exec(compile(ast.Module([*future, *nodes], []), module.__name__, "exec"), vars(module))


@pytest.fixture
def runner(monkeypatch):
    module = ModuleType("hpu_model_runner")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    copies = [n for n in definitions("utils.py") if getattr(n, "name", "").startswith("async_h2d")]
    batch = definitions("v1/worker/hpu_input_batch.py")
    execute([n for n in copies + batch if "vllm_gaudi" not in getattr(n, "module", "")], module)
    nodes = definitions("v1/worker/hpu_model_runner.py")
    (runner_class,) = [n for n in nodes if getattr(n, "name", "") == "HPUModelRunner"]
    runner_class.bases = []
    runner_class.body = [n for n in runner_class.body if getattr(n, "name", "") in METHODS]
    execute([runner_class], module)
    module.get_pp_group = lambda: SimpleNamespace(is_last_rank=True)
    module.async_h2d_update.__defaults__ = ("cpu",)
    module.MultiGroupBlockTable = MagicMock()  # it follows another vLLM, and holds no setting
    patch_gaudi(module)

    runner = object.__new__(module.HPUModelRunner)
    vars(runner).update(
        device=torch.device("cpu"), requests={}, encoder_cache={}, sampler=module.Sampler(),
        uses_mrope=False, use_async_scheduling=True, _gdn_req_to_base_slot={},
        _compact_gdn_group_ids=(),
        input_batch=module.InputBatch(
            max_num_reqs=4, max_model_len=64, max_num_batched_tokens=64, device=torch.device("cpu"),
            pin_memory=False, vocab_size=512, block_sizes=[16], kernel_block_sizes=[16],
        ),
    )  # fmt: skip
    return runner


def step(runner, computed, scheduled, **settings):
    """One pass over a request with a prompt of 10 tokens, padded to three rows."""
    output = SchedulerOutput.make_empty()
    output.num_scheduled_tokens = {"a": scheduled}
    if computed == 0:
        output.scheduled_new_reqs = [
            NewRequestData(
                req_id="a", prompt_token_ids=[3] * 10, mm_features=[], pooling_params=None,
                sampling_params=SamplingParams(**settings), block_ids=([0],),
                num_computed_tokens=0, lora_request=None,
            )
        ]  # fmt: skip
    else:
        output.scheduled_cached_reqs = CachedRequestData(
            req_ids=["a"], resumed_req_ids=set(), new_token_ids=[], all_token_ids={},
            new_block_ids=[None], num_computed_tokens=[computed], num_output_tokens=[0],
        )  # fmt: skip
    runner._update_states(output)
    metadata = runner._prepare_sampling(True, ["a"], pad_to=3)
    sampled = runner.sampler(logits=LOGITS.repeat(3, 1), sampling_metadata=metadata)
    return sampled.sampled_token_ids.flatten().tolist()


@pytest.mark.parametrize("chunks", [[10], [4, 4, 2]])
@pytest.mark.parametrize("backend", ["cpu", "gaudi-emulated"])
def test_discarded_prefill_samples_and_padding_rows_cost_no_step(
    runner, monkeypatch, chunks, backend
):
    monkeypatch.setenv("TOKENDRAW_BACKEND", backend)
    settings = {"seed": -5, "temperature": 1.5, "top_k": 200, "top_p": 0.9}
    passes = [*chunks, 1, 1]
    found = [step(runner, sum(passes[:i]), count, **settings) for i, count in enumerate(passes)]
    due = tokendraw.sample(LOGITS.repeat(3, 1), step=[10, 11, 12], backend="reference", **settings)
    assert found[-3:] == [[token] * 3 for token in due.tokens.tolist()]
    assert isinstance(runner.requests["a"].generator, SeededGenerator)
