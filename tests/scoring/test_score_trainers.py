"""Whole models: the GRPO example, and TRL's own way to the same numbers."""

import runpy
from pathlib import Path

import pytest
import torch

from tokendraw import MaskLists, score_hidden

transformers = pytest.importorskip("transformers")


def tiny(kind, vocab_size, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=vocab_size, **sizes, **heads, **settings
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def test_the_example_learns_its_task_with_no_gap_to_the_rollout(monkeypatch):
    monkeypatch.setenv("TOKENDRAW_BACKEND", "portable")
    grpo = runpy.run_path(str(Path(__file__).parents[2] / "examples/score_rollout.py"))["grpo"]
    model = tiny("llama", 12, tie_word_embeddings=True)
    lengths, _, gaps = zip(*grpo(model, [[3, 4, 5], [6]], 2, 8, 1e-2), strict=True)
    assert lengths[-1] < lengths[0] / 3
    assert max(gaps) < 1e-5


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("kind", "settings", "ours"),
    [
        ("llama", {"tie_word_embeddings": True}, {}),
        ("gemma2", {"final_logit_softcapping": 2.0}, {"soft_cap": 2.0}),
        ("granite", {"logits_scaling": 4.0}, {"logit_scale": 0.25}),
    ],
)
def test_values_and_gradients_are_those_of_trl(kind, settings, ours, masked):
    utils = pytest.importorskip("trl.trainer.utils")
    model = tiny(kind, 500, initializer_range=0.3, **settings)
    utils.add_fused_lm_head(model, temperature=0.7, outputs=("log_probs", "entropy"))
    supports = torch.rand(3, 9, 500).argsort()[..., :100]
    ids, named = supports[..., 0], supports[..., 1:3]
    labels = ids.where(torch.arange(9) < torch.tensor([[9], [4], [6]]), -100)
    sizes = torch.randint(3, 100, (3, 9, 1)).where(labels[..., None] >= 0, 0)
    supports = supports.where(torch.arange(100) < sizes, -1)

    extra = {"support_ids": supports if masked else None, "score_ids": named}
    theirs = model(ids, labels=labels, fused_lm_head=True, **extra)
    found = score_hidden(
        model.base_model(ids).last_hidden_state[:, :-1],
        model.lm_head.weight,
        labels[:, 1:],
        temperature=0.7,
        masks=MaskLists.from_padded(supports[:, 1:]) if masked else None,
        entropy=True,
        named=named[:, 1:],
        **ours,
    )
    pairs = [(found.chosen, theirs.log_probs), (found.named, theirs.score_log_probs)]
    if not masked:  # TRL's entropy ignores the mask
        pairs.append((found.entropy, theirs.entropy))
    weights = [torch.randn_like(due) for _, due in pairs]
    both = list(zip(*pairs, strict=True))
    torch.testing.assert_close(*both)
    gradients = [torch.autograd.grad(side, list(model.parameters()), weights) for side in both]
    for got, due in zip(*gradients, strict=True):
        assert (got - due).norm() < 1e-5 * due.norm()
