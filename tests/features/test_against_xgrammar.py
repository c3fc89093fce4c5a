import json
import math

import pytest
import torch

import tokendraw

xgrammar = pytest.importorskip("xgrammar")

SCHEMA = {
    "type": "object",
    "properties": {"tide": {"enum": ["in", "out"]}, "calm": {"type": "boolean"}},
    "required": ["tide", "calm"],
}


def test_a_bitmask_keeps_what_xgrammar_keeps_and_the_text_follows_the_schema(real, tokenizer):
    logits = real[0]
    vocab_size = logits.shape[1]
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=vocab_size)
    grammar = xgrammar.GrammarCompiler(info).compile_json_schema(SCHEMA, any_whitespace=False)
    matcher, bitmask = (
        xgrammar.GrammarMatcher(grammar),
        xgrammar.allocate_token_bitmask(1, vocab_size),
    )
    tokens = []
    while not matcher.is_terminated():
        row = logits[len(tokens) % len(logits), None]
        matcher.fill_next_token_bitmask(bitmask)
        result = tokendraw.sample(row, grammar_mask=bitmask, mask_width=0, seed=1, step=len(tokens))
        xgrammar.apply_token_bitmask_inplace(masked := row.clone(), bitmask)
        assert torch.equal(result.masks.to_dense(), masked > -math.inf)
        tokens.append(int(result.tokens))
        assert matcher.accept_token(tokens[-1])
    assert json.loads(tokenizer.decode(tokens, skip_special_tokens=True)).keys() == {"tide", "calm"}
