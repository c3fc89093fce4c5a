"""The conformance suite catches a screen whose bound is too small."""

import pytest

from tokendraw.interface.quantised import QuantisedHead
from tokendraw.testing.conformance import test_head as suite
from tokendraw.testing.subject import Subject


def test_a_bound_of_half_its_size_is_caught(backend, monkeypatch):
    if backend.record.screen is None:
        pytest.skip(f"{backend.name} has no screen")
    refresh = QuantisedHead.refresh

    def halved(copy):
        refresh(copy)
        copy.radii /= 2

    monkeypatch.setattr(QuantisedHead, "refresh", halved)
    with pytest.raises(AssertionError, match="due"):
        suite.test_a_hard_head_gives_the_tokens_of_its_logits(Subject(backend), "cancelling")
