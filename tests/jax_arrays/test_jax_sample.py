"""What conformance cannot reach through the backend: JAX's own dtypes, transforms and exports."""

import re
from functools import partial

import numpy as np
import pytest
import torch

jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402
import jax_cases  # noqa: E402
from jax_cases import COLUMNS, ROWS, VOCAB, assert_same_bits  # noqa: E402

import tokendraw  # noqa: E402
import tokendraw.jax  # noqa: E402
from tokendraw import Status  # noqa: E402

sample = partial(tokendraw.jax.sample, vocab_size=VOCAB)
LOGITS, SETTINGS = jax_cases.logits(), jax_cases.settings()


def reference(logits=LOGITS, **given):
    plain = {name: np.asarray(value).tolist() for name, value in given.items()}
    tensor = torch.from_numpy(np.asarray(logits, np.float32))
    return tokendraw.sample(tensor, vocab_size=VOCAB, backend="reference", **plain)


def test_all_the_features_together_give_the_references_result():
    logits, features = jax_cases.logits(np.float16), jax_cases.features()

    def in_a_large_batch(given):
        """Which takes its first round of rejection outside the loop."""
        given = jax.tree.map(lambda rows: np.concatenate([rows] * 3), given | {"logits": logits})
        return jax.tree.map(
            lambda rows: np.asarray(rows)[-ROWS:], sample(**given, logprobs_mode="processed")
        )

    found = in_a_large_batch(SETTINGS | features)
    wrapping = {"logprob_token_ids": features["logprob_token_ids"] + np.int64(2**32)}
    beyond = in_a_large_batch(SETTINGS | features | wrapping)
    assert np.isfinite(found.logprobs.named).any() and np.isneginf(beyond.logprobs.named).all()

    del features["prompt_counts"], features["output_counts"]
    features["prompt_ids"], features["output_ids"] = jax_cases.history()
    features["logit_bias"] = [
        dict(enumerate(row[:VOCAB].tolist())) for row in features["logit_bias"]
    ]
    features["grammar_mask"] = torch.from_numpy(features["grammar_mask"])
    settings = {name: values.tolist() for name, values in SETTINGS.items() if name != "step"}
    options = {"vocab_size": VOCAB, "logprobs_mode": "processed", "backend": "reference"}
    due = tokendraw.sample(torch.from_numpy(logits), **settings, **features, **options)
    assert found.tokens.tolist() == due.tokens.tolist()
    for name, values in vars(found.logprobs).items():
        np.testing.assert_allclose(values, getattr(due.logprobs, name), rtol=2e-5, atol=2e-5)


def test_vmap_in_scan_in_jit_gives_the_tokens_of_plain_calls():
    settings = {name: values for name, values in SETTINGS.items() if name != "step"}

    def one_step(step, _):
        by_row = jax.vmap(lambda row, own: sample(row, step=step, **own))
        return step + 1, by_row(LOGITS, settings).tokens

    _, tokens = jax.jit(lambda: jax.lax.scan(one_step, 0, length=3))()
    for step in range(3):
        assert_same_bits(tokens[step], sample(LOGITS, step=step, **settings).tokens)
        assert tokens[step].tolist() == reference(step=step, **settings).tokens.tolist()


def test_changing_a_setting_compiles_nothing(xla_compiles):
    sample(LOGITS, temperature=0)
    xla_compiles.clear()
    for settings in (
        SETTINGS,
        {"top_p": 0.3, "seed": 2**64 - 1, "step": 7},
        {
            "top_k": [None, 2**40] * 8,
            "min_p": 0.1,
            "seed": range(ROWS),
            "step": 0,
            "sample_index": 3,
        },
        {"temperature": 2, "top_k": 40.0, "seed": np.arange(ROWS) << 40, "step": np.int64(1)},
    ):
        tokens, status = sample(LOGITS, **settings)
        assert tokens.tolist() == reference(**settings).tokens.tolist() and not np.any(
            status.tolist()
        )
    assert xla_compiles == []
    jax.jit(lambda: 1)()
    assert xla_compiles, "the listener is deaf"


def test_every_form_of_a_seed_gives_its_tokens():
    seeds = [(-1) ** row * (row * 0x0123_4567_89AB_CDEF) for row in range(ROWS)]
    low, high = tokendraw.jax.split_seed(seeds)
    due = reference(seed=seeds, step=0).tokens.tolist()
    for seed in seeds, np.array(seeds), (low, high), np.stack([low, high], 1).view(np.int32):
        assert sample(LOGITS, seed=seed, step=0).tokens.tolist() == due
    for narrow in np.int32(-2), np.uint32(2**32 - 2):
        halves = tokendraw.jax.split_seed(jax.device_put(narrow))
        assert_same_bits(halves, tokendraw.jax.split_seed(int(narrow)))


def test_a_bad_value_on_the_device_fails_its_row_alone():
    given = {name: values.copy() for name, values in SETTINGS.items()}
    given["sample_index"] = np.zeros(ROWS, np.int32)
    due = sample(LOGITS, **given).tokens.tolist()
    bad = [("temperature", np.nan), ("temperature", -1e-45), ("temperature", np.inf)]
    bad += [("top_k", -2), ("top_p", 1.001), ("min_p", -0.1), ("step", -1), ("sample_index", -1)]
    for row, (name, value) in enumerate(bad):
        given[name][row] = value
    on_device = jax.device_put(given) | {"seed": given["seed"]}
    tokens, status = sample(LOGITS, **on_device)
    assert tokens.tolist() == [0] * len(bad) + due[len(bad) :]
    assert status.tolist() == [Status.INVALID] * len(bad) + [Status.OK] * (ROWS - len(bad))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"top_p": 1.5}, "top_p=1.5 is not valid"),
        ({"temperature": np.full(ROWS, np.nan)}, "temperature=nan"),
        ({"temperature": "hot"}, "temperature='hot'"),
        ({"step": 2**31}, "step=2147483648"),
        ({"top_k": jax.device_put(np.float32(3))}, "top_k has dtype float32"),
        ({"top_k": [1, 2]}, r"top_k has shape \[2\]"),
        ({"seed": None}, "needs a seed and a step"),
        ({"step": None}, "needs a seed and a step"),
        ({"seed": 2**64}, "seed=18446744073709551616"),
        ({"seed": (1, 2, 3)}, "not .low, high."),
        ({"seed": jax.device_put(np.float32(3))}, "seed has dtype float32"),
        ({"presence_penalty": 0.5}, "presence_penalty needs output_counts"),
        ({"output_counts": np.zeros((ROWS, VOCAB - 1), int)}, "output_counts has shape"),
        ({"grammar_mask": np.ones((ROWS, COLUMNS), bool)}, "grammar_mask has dtype bool"),
        ({"logit_bias": {VOCAB: 1.0}}, "logit_bias has the id 8400"),
        ({"logit_bias": [{1: 1.0}] * ROWS}, "logit_bias has dtype object"),
        ({"logprob_token_ids": [[1], [1, 2]]}, "logprob_token_ids has rows of different lengths"),
        ({"logprobs": 21}, "more than max_logprobs=20"),
        ({"logprobs_mode": "cooked"}, "logprobs_mode='cooked'"),
        ({"vocab_size": COLUMNS + 1}, "vocab_size=8449"),
        ({"logits": torch.zeros(1, 2)}, "must be a JAX array"),
        ({"logits": np.zeros((1, 2), int)}, "logits have dtype int64"),
    ],
)
def test_a_bad_argument_on_the_host_raises_an_error_that_names_it(given, message):
    with pytest.raises(ValueError, match=message):
        sample(**{"logits": LOGITS, "seed": 0, "step": 0, **given})


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_it_lowers_for_a_tpu_with_no_sort_no_custom_call_and_no_64_bits(mode):
    function = jax.jit(partial(sample, logprobs_mode=mode))
    exported = jax.export.export(function, platforms=["tpu"])(
        LOGITS, **SETTINGS, **jax_cases.features()
    )
    operations = set(re.findall(r"\b(?:stablehlo|chlo|mhlo)\.(\w+)", exported.mlir_module()))
    assert "while" in operations and operations.isdisjoint({"sort", "top_k", "custom_call"})
    assert not re.search(r"tensor<[\dx]*(?:u?i|f)64>", exported.mlir_module())


def test_logits_are_drawn_from_as_the_model_rounded_them():
    """Within one program, XLA may skip a rounding to bfloat16."""
    unrounded = jnp.asarray(np.float32([[1, 1.001]]))
    greedy = jax.jit(lambda x: tokendraw.jax.sample(x.astype(jnp.bfloat16), temperature=0).tokens)
    assert greedy(unrounded).tolist() == [0]
