"""`create_sampler` adds processors to any backend."""

import pytest
import torch

from ..engine import Engine

pytestmark = pytest.mark.tokendraw_capability("processors")


def _count_on(input_ids, logits):
    logits[0, input_ids.sum()] = 99
    return logits


def test_a_processor_sees_the_history_and_changes_only_a_copy_of_its_own_row(subject):
    engine = Engine(subject, "edits", features=["processors"])
    slots = [engine.add(temperature=0), engine.add([1, -1], [2], logits_processor=_count_on)]
    logits = torch.zeros(2, engine.config.vocab_size, device=subject.device)
    assert [engine.advance(slots, logits) for _ in range(2)] == [[0, 3], [0, 6]]
    assert not logits.any()


def test_a_processor_sees_the_drafts_before_its_row(subject):
    features = ["processors", "speculation", "rejection"]
    engine = Engine(subject, "speculation", needs=["speculation"], features=features)
    slot = engine.add([1], [2], logits_processor=_count_on)
    assert engine.verify([slot], [0], [[3, 6]]).tokens.tolist() == [[3, 6, 12]]
