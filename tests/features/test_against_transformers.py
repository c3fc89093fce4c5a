"""Each option that transformers also has gives its distribution, on a real model's logits."""

import math

import pytest
import torch

import tokendraw

hf = pytest.importorskip("transformers.generation.logits_process")

PROMPT = 9


def cases(ids):
    """Our settings, and the same in transformers' processors, for a text of these ids."""
    the, tide, came = ids[-3:]
    sequences = [[the], [the, tide], [the, tide, came], [tide, the, came]]
    return {
        "temperature": ({"temperature": 0.6}, [hf.TemperatureLogitsWarper(0.6)]),
        "top_k": ({"top_k": 40}, [hf.TopKLogitsWarper(40)]),
        "top_p": ({"top_p": 0.8}, [hf.TopPLogitsWarper(0.8)]),
        "min_p": ({"min_p": 0.02}, [hf.MinPLogitsWarper(0.02)]),
        "typical_p": ({"typical_p": 0.5}, [hf.TypicalLogitsWarper(0.5)]),
        "epsilon": ({"epsilon_cutoff": 3e-3}, [hf.EpsilonLogitsWarper(3e-3)]),
        "eta": ({"eta_cutoff": 3e-3}, [hf.EtaLogitsWarper(3e-3)]),
        "repetition": ({"repetition_penalty": 1.3}, [hf.RepetitionPenaltyLogitsProcessor(1.3)]),
        "window": (
            {"repetition_penalty": 1.3, "penalty_window": 5},
            [lambda ids, x: hf.RepetitionPenaltyLogitsProcessor(1.3)(ids[:, -5:], x)],
        ),
        "n-grams": ({"no_repeat_ngram_size": 3}, [hf.NoRepeatNGramLogitsProcessor(3)]),
        "bad words": ({"banned_sequences": sequences}, [hf.NoBadWordsLogitsProcessor(sequences)]),
        "suppress": ({"banned_token_ids": [the]}, [hf.SuppressTokensLogitsProcessor([the])]),
        "allowed": (
            {"allowed_token_ids": ids},
            [hf.PrefixConstrainedLogitsProcessor(lambda *_: ids, 1)],
        ),
        "bias": (
            {"logit_bias": {the: -2.5, tide: 4.0}},
            [hf.SequenceBiasLogitsProcessor({(the,): -2.5, (tide,): 4.0})],
        ),
        "min_tokens": (
            {"min_tokens": len(ids) - PROMPT - 4, "stop_token_ids": [the]},
            [hf.MinNewTokensLengthLogitsProcessor(PROMPT, len(ids) - PROMPT - 4, [the])],
        ),
        "forced": (
            {"forced_tokens": [-1] * 11 + [tide]},
            [hf.ForcedEOSTokenLogitsProcessor(len(ids) + 1, tide)],
        ),
        "processor": ({"logits_processor": hf.TopKLogitsWarper(3)}, [hf.TopKLogitsWarper(3)]),
    }


def expect_same(real, settings, processors):
    logits, histories = real
    result = tokendraw.sample(
        logits,
        prompt_ids=histories[0][:PROMPT],
        output_ids=[history[PROMPT:] for history in histories],
        mask_width=0,
        logprobs=100,
        logprobs_mode="processed",
        **settings,
    )
    changed = False
    for row, history in enumerate(histories):
        theirs = logits[row : row + 1].clone()
        for processor in processors:
            theirs = processor(torch.tensor([history]), theirs)
        changed |= not torch.equal(theirs[0], logits[row])
        assert torch.equal(result.masks.to_dense()[row], theirs[0] > -math.inf)
        due, ids = theirs[0].double().log_softmax(0).float(), result.logprobs.top_ids[row]
        top = result.logprobs.top[row]
        torch.testing.assert_close(top, due.topk(100).values, rtol=0, atol=1e-5)
        torch.testing.assert_close(top[ids >= 0], due[ids[ids >= 0]], rtol=0, atol=1e-5)
    assert changed


@pytest.mark.parametrize("name", cases(list(range(99))))
def test_an_option_equals_its_processor(real, name):
    expect_same(real, *cases(real[1][-1])[name])


def test_the_order_of_transformers_is_that_of_its_generate(real):
    transformers = pytest.importorskip("transformers")
    settings = {
        "repetition_penalty": 1.2,
        "no_repeat_ngram_size": 3,
        "temperature": 1.4,
        "top_k": 200,
        "top_p": 0.9,
        "min_p": 0.01,
        "typical_p": 0.9,
        "epsilon_cutoff": 3e-3,
        "eta_cutoff": 0.02,
    }
    sizes = {"vocab_size": 4, "n_embd": 2, "n_layer": 1, "n_head": 1}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    config = transformers.GenerationConfig(do_sample=True, **settings)
    processors = model._get_logits_processor(config, input_ids_seq_length=PROMPT, device="cpu")
    assert len(processors) == len(settings)
    expect_same(real, {**settings, "order": "transformers"}, processors)
