from math import inf, nan

import pytest
import torch

from ... import BackendError, Batch, SampleResult, Status, sample
from ...interface.config import LOGITS_DTYPES
from ..recipes import SMALL, row

pytestmark = pytest.mark.tokendraw_capability("refusals")

_BAD_VALUES = {
    "temperature": (1.0, [nan, inf, -0.5]),
    "top_k": (0, [-2, -(2**31)]),
    "top_p": (1.0, [nan, 1.001, -0.1]),
    "min_p": (0.0, [nan, 1.001, -0.1]),
    "step": (0, [-1, 2**31, 2**32]),
    "sample_index": (0, [-1]),
}


@pytest.mark.parametrize("name", _BAD_VALUES)
def test_a_bad_value_on_the_device_makes_its_row_invalid(subject, name):
    good, bad = _BAD_VALUES[name]
    statuses = [Status.INVALID] * len(bad) + [Status.OK]
    subject.expect(row({9: 0}), [0] * len(bad) + [9], statuses, **{name: [*bad, good]})


def test_a_slot_out_of_range_makes_its_row_invalid(subject):
    statuses = [Status.INVALID] * 4 + [Status.OK]
    subject.expect(
        row({9: 0}), [0, 0, 0, 0, 9], statuses, slots=[2, -2, 2**32, 2**40, 1], seed=[1, 2]
    )


def test_invalid_outranks_nan_and_empty_even_when_greedy(subject):
    logits = torch.stack([row([nan]), row([]), row({9: 0})])
    subject.expect(logits, 0, Status.INVALID, temperature=[1.0, 1.0, 0.0], top_p=2.0)


def test_a_bad_value_on_the_host_raises_an_error_that_names_it(subject):
    logits = torch.zeros(1, SMALL, device=subject.device)
    cases = [(name, value) for name, (_, bad) in _BAD_VALUES.items() for value in bad]
    for name, value in [*cases, ("seed", 2**64)]:
        with pytest.raises(ValueError, match=f"{name}={value}"):
            sample(logits, backend=subject.name, **{"step": 0, name: value})


def test_a_wrong_shape_dtype_or_device_raises_before_anything_is_written(subject):
    sampler = subject.create(SMALL, max_requests=2, dtypes=[torch.float32])
    logits, batch = torch.zeros(2, SMALL, device=subject.device), subject.batch(2)
    elsewhere = Batch(
        **{name: getattr(batch, name).to("meta") for name in ("slots", "steps", "seed")}
    )
    calls = {
        "one dimension": (logits[0], batch),
        "too few columns": (logits[:, :-1], batch),
        "more rows than the config": (logits[[0, 0, 0]], subject.batch(3, slots=[0, 0, 0])),
        "more slots than the config": (logits, subject.batch(2, slots=[0, 1], seed=range(3))),
        "a batch of another length": (logits, subject.batch(1)),
        "a dtype that the config omits": (logits.half(), batch),
        "integer logits": (logits.int(), batch),
        "logits on another device": (logits.to("meta"), batch),
        "a batch on another device": (logits, elsewhere),
    }
    for fault, (wrong_logits, wrong_batch) in calls.items():
        out = SampleResult.empty(len(wrong_batch.slots), subject.device)
        out.tokens.fill_(77)
        with pytest.raises(ValueError):
            sampler.sample(wrong_logits, wrong_batch, out=out)
            pytest.fail(f"accepted {fault}")
        assert set(out.tokens.tolist()) == {77}, f"wrote a result for {fault}"
    with pytest.raises(ValueError):
        sampler.sample(logits, batch, out=SampleResult.empty(1, subject.device))


def test_what_a_backend_does_not_declare_is_refused(subject):
    with pytest.raises(BackendError, match="no-such-feature"):
        subject.create(SMALL, features=["no-such-feature"])
    for dtype in set(LOGITS_DTYPES) - set(subject.dtypes):
        with pytest.raises(BackendError, match=str(dtype).removeprefix("torch.")):
            subject.create(SMALL, dtypes=[dtype])
