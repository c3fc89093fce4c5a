import random
from dataclasses import asdict

import numpy as np
import pytest
import torch
from scipy import special, stats

import tokendraw
from tokendraw import RequestTable, SamplerConfig, SamplingParams, Watermark, detect
from tokendraw.interface import prf
from tokendraw.interface.params import seed_words
from tokendraw.interface.watermark import keys_in_use
from tokendraw.testing import marks
from tokendraw.testing.marks import VECTORS

KEY = 0x1234_5678_9ABC_DEF1


def test_the_function_and_the_suites_own_give_vllms_uniforms():
    for case in VECTORS["prf"]:
        key, context, token = int(case["key"], 16), case["context"], case["token"]
        arguments = map(torch.tensor, ([seed_words(key)], [context], [[token]]))
        assert float(prf.philox_uniforms(*arguments)) == case["u"]
        assert marks.uniforms(key, context, [token]).tolist() == [case["u"]]


def test_the_extreme_words_give_vllms_uniforms(monkeypatch):
    words = torch.tensor([int(case["word"], 16) for case in VECTORS["uniform"]])
    monkeypatch.setattr(prf, "token_words", lambda *_: words)
    assert prf.philox_uniforms(None, None, None).tolist() == [c["u"] for c in VECTORS["uniform"]]


def test_two_keys_are_derived_as_in_vllm():
    for case in VECTORS["derived_keys"]:
        key, *derived = (int(case[name], 16) for name in ("key", "key_a", "key_b"))
        assert list(keys_in_use(Watermark(key=key, alpha=0.5))) == derived


@pytest.mark.parametrize("case", VECTORS["detect"])
def test_a_detection_is_that_of_vllm(case):
    watermark = Watermark(
        key=int(case["key"], 16), alpha=case["alpha"], context_width=case["width"]
    )
    found = asdict(detect(case["tokens"], watermark, deduplicate=case["deduplicate"]))
    assert found == pytest.approx({name: case[name] for name in found}, rel=1e-9, abs=0)


@pytest.mark.parametrize("length", [30, 1000, 100_000])
def test_the_p_value_is_the_tail_of_the_gamma_law(length):
    found = detect(np.arange(length), Watermark(key=KEY))
    assert found.p_value == pytest.approx(special.gammaincc(length, found.score), rel=1e-7)


def test_p_values_are_uniform_over_keys_even_for_a_text_that_loops():
    dice, text = random.Random(0), list(range(12)) * 20
    p_values = [detect(text, Watermark(key=dice.getrandbits(64))).p_value for _ in range(300)]
    assert stats.kstest(p_values, "uniform").pvalue > 1e-3


def own_function(key, contexts, tokens):
    return ((key[:, :1] + 31 * contexts.sum(1, keepdim=True) + 97 * tokens) % 101 + 0.5) / 101


@pytest.mark.parametrize("options", [{}, {"alpha": 0.3}, {"prf": own_function}])
def test_a_marked_text_is_found_under_its_own_key_only(options):
    watermark, text = Watermark(key=KEY, **options), []
    for _ in range(30):
        result = tokendraw.sample(torch.zeros(1, 50), watermark=watermark, output_ids=text, seed=1)
        text.append(int(result.tokens))
    assert detect(text, watermark).p_value < 1e-9
    assert not detect(text, Watermark(key=KEY + 40, **options)).is_watermarked


@pytest.mark.parametrize(("alpha", "which"), [(0, 0), (1, 1)])
def test_at_either_end_of_alpha_one_key_alone_is_computed(alpha, which):
    seen = set()

    def recording(key, contexts, tokens):
        seen.update(map(tuple, key.tolist()))
        return own_function(key, contexts, tokens)

    watermark = Watermark(key=KEY, alpha=alpha, prf=recording)
    detect(tokendraw.sample(torch.zeros(20, 5), watermark=watermark).tokens, watermark)
    assert seen == {seed_words(keys_in_use(watermark)[which])}


def test_averaged_over_keys_the_distribution_is_unchanged():
    config = SamplerConfig(
        vocab_size=4, max_requests=600, max_history=1, watermark=Watermark(key=0)
    )
    table, dice, slots = RequestTable(config, "cpu"), random.Random(0), []
    for _ in range(600):
        table.rotate_watermark_key(dice.getrandbits(64))
        slots.append(table.add(SamplingParams(seed=0)))
    shares = torch.tensor([0.125, 0.5, 0.25, 0.125])
    sampler = tokendraw.create_sampler("cpu", config)
    tokens = sampler.sample(shares.log().expand(600, -1), table.batch(slots)).tokens
    assert stats.chisquare(tokens.bincount(minlength=4), shares * 600).pvalue > 1e-3


def test_a_string_is_tokenized_and_needs_its_tokenizer(tokenizer):
    text, watermark = "The tide came in.", Watermark(key=KEY)
    assert detect(text, watermark, tokenizer=tokenizer) == detect(tokenizer.encode(text), watermark)
    with pytest.raises(ValueError, match="tokenizer"):
        detect(text, watermark)


def test_a_key_shows_in_no_repr_and_no_error():
    watermark = Watermark(key=KEY)
    config = SamplerConfig(vocab_size=4, max_requests=1, watermark=watermark)
    table = RequestTable(config, "cpu")
    shown = [repr(thing) for thing in (config, table.batch([table.add(SamplingParams())]))]
    for refused in (
        lambda: Watermark(key=-KEY),
        lambda: Watermark(key=str(KEY)),
        lambda: table.rotate_watermark_key(-KEY),
        lambda: SamplerConfig(vocab_size=4, watermark=KEY),
        lambda: tokendraw.sample(torch.zeros(1, 4), watermark=KEY),
        lambda: SamplingParams(watermark=KEY),
        lambda: detect([1], KEY),
    ):
        with pytest.raises(ValueError) as error:
            refused()
        shown.append(str(error.value))
    for secret in (KEY, f"{KEY:x}", *seed_words(KEY)):
        assert str(secret) not in " ".join(shown)
