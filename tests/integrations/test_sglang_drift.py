"""What can be checked with SGLang's source alone."""

import ast
from importlib.util import find_spec

import pytest
import torch
from engine_sources import SGLANG, copy_of, edit, source_of

import tokendraw
from tokendraw.cli import main
from tokendraw.integrations.sglang import find_drift

SAMPLER, PIPELINE = "layers/sampler.py", "sampling/sampling_pipeline.py"

# fmt: off
EDITS = [
    (SAMPLER, "        target_logprobs = None\n", "        logits = xtc(logits)\n", "would skip"),
    (SAMPLER, "probs_sum > top_ps", "probs_sum / kept > top_ps", "another order"),
    (SAMPLER, "_CUSTOM_SAMPLER_FACTORIES[backend]()", "Sampler()", "chosen in another way"),
    (PIPELINE, "forward_batch.seq_lens - 1", "forward_batch.seq_lens", "would skip"),
    ("model_executor/model_runner.py", "= create_sampler()", "= Sampler()", "chosen in another"),
    ("arg_groups/pipeline.py", "run_hook(handle_deterministic_inference, ", "force(", "chosen"),
    ("managers/tp_worker.py", "seed(self.random_seed)", "seed(self.rank)", "share a random seed"),
    ("layers/logprob_processor.py", "logprobs.clamp_(min=", "logprobs.clamp_(max=", "logprobs or"),
]
# fmt: on


@pytest.mark.parametrize("release", SGLANG)
def test_each_release_has_every_seam(release):
    assert find_drift(source_of("sglang", release)) == []


@pytest.mark.parametrize(("file", "old", "new", "cause"), EDITS)
def test_the_doctor_exits_2_and_names_what_has_moved(tmp_path, capsys, file, old, new, cause):
    source = copy_of(source_of("sglang", SGLANG[-1]), tmp_path)
    edit(source / "srt" / file, old, new)
    assert main(["doctor", "sglang", "--source", str(source)]) == 2
    said = capsys.readouterr().out
    assert cause in said and file in said


@pytest.mark.skipif(find_spec("sglang") is not None, reason="SGLang is installed")
def test_the_doctor_exits_1_without_sglang_and_2_for_an_option_of_vllms(capsys):
    source = str(source_of("sglang", SGLANG[-1]))
    assert main(["doctor", "sglang"]) == main(["doctor", "sglang", "--source", source]) == 1
    assert "SGLang is not installed" in capsys.readouterr().out
    assert main(["doctor", "sglang", "--gaudi-source", source]) == 2


def test_the_order_keeps_what_sglangs_own_filter_keeps():
    name, scope = "top_k_top_p_min_p_filter_sorted_probs_torch", {"torch": torch}
    tree = ast.parse((source_of("sglang", SGLANG[-1]) / "srt" / SAMPLER).read_bytes())
    exec(next(ast.unparse(node) for node in tree.body if getattr(node, "name", "") == name), scope)

    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(300, 100, generator=generator)
    top_k = torch.randint(1, 30, (300,), generator=generator)
    top_p, min_p = torch.rand(2, 300, generator=generator) * torch.tensor([[1], [0.2]])
    ranked, ids = (logits / 0.8).softmax(1).sort(descending=True)
    scope[name](ranked, top_k, top_p, min_p, True)
    due = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, ids, ranked > 0)
    settings = {"temperature": 0.8, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    for order in ("sglang", "vllm", "transformers"):
        found = tokendraw.sample(logits, **settings, order=order, mask_width=0, backend="reference")
        assert found.masks.to_dense().equal(due) == (order == "sglang")
