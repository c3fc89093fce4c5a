"""Under either rule, the output of a verification is distributed as the target."""

from math import inf, log, nan

import numpy as np
import pytest
import torch
from scipy import stats

from ...interface.noise import Purpose
from .. import marks
from ..engine import Engine
from ..setups import VOCAB

rejection = pytest.mark.tokendraw_capability("rejection", optional=True)
coupled = pytest.mark.tokendraw_capability("speculation", optional=True)

# Markov chains over tokens 0 to 3. The last row opens a sequence; top-k cuts the target's rarest.
_TARGET = [
    [0.6, 0.1, 0.3, 0.05],
    [0.2, 0.3, 0.5, 0.05],
    [0.3, 0.5, 0.2, 0.05],
    [0.1, 0.5, 0.4, 0.05],
]
_DRAFTS = {
    "poor": [[0.1, 0.7, 0.2, 0], [0.7, 0.2, 0.1, 0], [0.1, 0.1, 0.8, 0], [0.6, 0.35, 0.05, 0]],
    "equal": [[*row[:3], 0] for row in _TARGET],
    "outside the support": [[0.2, 0, 0.1, 0.7]] * 4,
}


def _logits(chain):
    return torch.nn.functional.pad(torch.tensor(chain).log(), (0, VOCAB - 4), value=-inf)


def _speculate(engine, slots, last, draft, classical):
    """One round of two drafts, drawn with the requests' own noise as an engine's would be."""
    drafts, before = torch.full((len(slots), 2), -1), [last]
    for ahead in range(2):
        drawn = engine.sample(slots, draft[before[-1]], drafts=drafts, ahead=ahead).check()
        drafts[:, ahead] = drawn.tokens.cpu()
        before.append(drafts[:, ahead])
    path = torch.stack(before, 1)
    proposal = draft[path[:, :2]] if classical else None
    logits = _logits(_TARGET)[path.flatten()]
    return engine.verify(slots, logits, drafts, draft_logits=proposal).check().tokens.cpu()


@pytest.mark.parametrize("draft", _DRAFTS)
@pytest.mark.parametrize(
    "rule", [pytest.param("coupled", marks=coupled), pytest.param("classical", marks=rejection)]
)
def test_two_token_sequences_follow_the_target(subject, rule, draft):
    if subject.target.emulated:
        pytest.skip("an emulation is too slow for statistics, and is held to the reference instead")
    engine = Engine(subject, "speculation", max_requests=512)
    slots = [engine.add(seed=seed, top_k=3) for seed in range(512)]
    counts, proposal = np.zeros((4, 4)), _logits(_DRAFTS[draft])
    for _ in range(subject.size(7, emulated=0, accelerator=40)):
        tokens = _speculate(engine, slots, torch.full((512,), 3), proposal, rule == "classical")
        assert draft != "equal" or (tokens >= 0).all(), "an equal draft is always accepted"
        short = (tokens[:, 1] < 0).nonzero()[:, 0]
        if len(short):
            rest = [slots[index] for index in short]
            more = _speculate(engine, rest, tokens[short, 0], proposal, rule == "classical")
            tokens[short, 1] = more[:, 0]
        np.add.at(counts, (tokens[:, 0].numpy(), tokens[:, 1].numpy()), 1)
    assert counts[:3, :3].sum() == counts.sum(), "drew a token that top-k cuts"
    target = np.array(_TARGET)[:, :3]
    expected = (target[3, :, None] * target[:3]).ravel() * counts.sum()
    p_value = stats.chisquare(counts[:3, :3].ravel(), expected).pvalue
    assert p_value > 1e-4, f"counts {counts[:3, :3].ravel()} are unlike the expected {expected}"


@rejection
def test_a_draft_is_accepted_by_a_coin_of_its_own_at_the_ratio_of_the_probabilities(subject):
    engine, seeds = Engine(subject, "speculation"), range(subject.size(64, emulated=3))
    slots = [engine.add([9], seed=seed) for seed in seeds]
    proposal = engine.row([log(0.8), log(0.2)]).repeat(len(slots), 1, 1) + 5
    result = engine.verify(slots, [log(0.4), log(0.6)], [[0]] * len(slots), draft_logits=proposal)
    accepted = [marks.coin(seed, 1, Purpose.ACCEPT_DRAFT) < 0.5 for seed in seeds]
    assert result.counts.tolist() == [1 + hit for hit in accepted]
    assert result.tokens[:, 0].tolist() == [1 - hit for hit in accepted]


@rejection
def test_the_classical_rule_accepts_no_padded_invalid_or_impossible_draft(subject):
    engine = Engine(subject, "speculation")
    drafts, due = [[-1], [VOCAB], [3], [3]], [0, VOCAB - 1, 4, 4]
    logits = torch.stack([engine.row({token: 0}) for token in due])
    proposal = logits.clone()[:, None]
    proposal[3, 0, 3] = nan
    slots = [engine.add() for _ in due]
    result = engine.verify(slots, logits.repeat_interleave(2, 0), drafts, draft_logits=proposal)
    assert result.tokens.tolist() == [[token, -1] for token in due]


@rejection
def test_under_the_classical_rule_a_greedy_request_stays_greedy(subject):
    engine = Engine(subject, "speculation")
    proposal = engine.row([0, 0]).repeat(1, 2, 1)
    result = engine.verify([engine.add(temperature=0)], [1, 1], [[0, 1]], draft_logits=proposal)
    assert result.tokens.tolist() == [[0, 0, -1]]
