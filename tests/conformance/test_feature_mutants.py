"""The features' tests catch the reference itself, once a subtle fault is put into it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from test_mutants import SUITE

from tokendraw.backends.reference import contract, edits, filters, pipeline, rejection, watermark
from tokendraw.backends.reference.request import Request
from tokendraw.interface import prf
from tokendraw.interface.noise import Purpose
from tokendraw.interface.state import Integer
from tokendraw.testing.subject import Subject
from tokendraw.testing.targets import named_target

MUTANTS = []


def caught_by(rule, owner, name, /, **arguments):
    """The mutant replaces `owner.name`, and gets the original as its first argument."""

    def enlist(mutant):
        MUTANTS.append(pytest.param(mutant, owner, name, rule, arguments, id=mutant.__name__))

    return enlist


def _with_integer(request, column, value):
    integers = [value if index == column else old for index, old in enumerate(request.integers)]
    return replace(request, integers=integers)


@caught_by("frequency_and_presence_count_the_output_only", edits, "_penalise")
def prompt_counted_as_output(original, logits, request):
    return original(logits, _with_integer(request, Integer.PROMPT_LENGTH, 0))


@caught_by("a_window_forgets_tokens_of_the_prompt_and_of_the_output", edits, "_penalise")
def window_one_too_long(original, logits, request):
    longer = request.integers[Integer.PENALTY_WINDOW] + 1
    return original(logits, _with_integer(request, Integer.PENALTY_WINDOW, longer))


@caught_by("a_count_may_pass_16_bits", np, "bincount", count=2**16 - 2)
def counts_saturate(original, *args, **kwargs):
    return original(*args, **kwargs).clip(max=2**16 - 1)


@caught_by("bans_see_the_drafts_before_each_position", Request, "read")
def drafts_left_out_of_the_history(original, state, slot, step, tentative):
    return original(state, slot, step - len(tentative), [])


@caught_by("xtc_has_a_coin_of_its_own", filters, "coin")
def xtc_shares_the_draws_noise(original, *arguments):
    return original(*arguments[:-1], Purpose.DRAW)


@caught_by("a_thinking_message_is_forced_ahead_of_the_end_marker", Request, "ids")
def message_forced_backwards(original, request, name):
    return original(request, name)[::-1]


@caught_by(
    "a_breaker_of_several_tokens_ends_a_repeat_only_if_it_is_whole",
    edits,
    "_breaker_sequences",
    pair=(4, 6),
    loss=4,
)
def last_token_stands_for_a_breaker(original, request):
    return [ids[-1:] for ids in original(request)]


@caught_by("xtc_drops_nothing_where_it_would_drop_a_spared_token", contract, "spare")
def xtc_off_in_any_row_that_spares(original, passed, spared):
    return passed | spared.any(1, keepdim=True)


@caught_by("the_mode_names_the_distribution", pipeline, "write_logprobs", mode="processed")
def logprobs_ignore_temperature(original, out, rows, mode, logits, temperature, *rest):
    return original(out, rows, mode, logits, 1.0, *rest)


@caught_by("a_mask_has_a_count_ascending_ids_and_little_endian_bits", pipeline, "write_masks")
def last_byte_of_a_mask_lost(original, kept, counts, token_ids, packed):
    original(kept, counts, token_ids, packed)
    packed[:, -1] = 0


@caught_by("a_rotated_key_marks_new_requests_only", prf, "context_state")
def key_cut_to_32_bits(original, key, contexts):
    return original(key * torch.tensor([1, 0]), contexts)


@caught_by(
    "the_scope_all_skips_the_opening_and_the_contexts_of_the_prompt",
    watermark,
    "_repeats",
    history=5,
    repeats=[11],
)
def watermark_history_unbounded(original, request, watermark):
    return original(_with_integer(request, Integer.WATERMARK_WINDOW, 2**30), watermark)


@caught_by(
    "two_token_sequences_follow_the_target", rejection, "noise", rule="classical", draft="poor"
)
def drafts_noise_reused_after_a_rejection(original, rows, vocab_size, purpose):
    return contract.noise(rows, vocab_size, Purpose.DRAW)


@pytest.mark.parametrize(("mutant", "owner", "name", "rule", "arguments"), MUTANTS)
def test_a_faulty_feature_is_caught_by_the_test_of_its_rule(
    monkeypatch, mutant, owner, name, rule, arguments
):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: mutant(original, *args, **kwargs))
    with pytest.raises(AssertionError):
        SUITE[rule](Subject(named_target("reference")), **arguments)
