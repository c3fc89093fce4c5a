"""The suite's vocabularies are small and ragged, so its features never meet the fast scan."""

import pytest
from cuda_engine import VOCAB

from tokendraw.testing.conformance import test_mixed_features as mixed
from tokendraw.testing.layouts import LAYOUTS
from tokendraw.testing.setups import SETUPS
from tokendraw.testing.subject import Subject
from tokendraw.testing.targets import named_target

ALIGNED = {name: LAYOUTS[name] for name in ("contiguous", "aligned rows", "last position")}


@pytest.mark.cuda
@pytest.mark.parametrize("setup", SETUPS)
def test_every_feature_equals_the_references_at_a_real_vocabulary(monkeypatch, setup):
    monkeypatch.setitem(SETUPS, setup, SETUPS[setup] | {"vocab_size": VOCAB})
    monkeypatch.setattr(mixed, "LAYOUTS", ALIGNED)  # no other layout takes the fast scan
    mixed.test_a_run_of_mixed_requests_equals_the_references(Subject(named_target("cuda")), setup)
