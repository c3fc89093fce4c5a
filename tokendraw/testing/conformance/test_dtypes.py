from math import inf, nan

import pytest
import torch

from ... import Status
from ...interface.limits import DTYPE_NAMES
from .. import recipes
from ..recipes import MEDIUM, row

each_dtype = pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(
            getattr(torch, name),
            id=name,
            marks=pytest.mark.tokendraw_capability(name, optional=True),
        )
        for name in DTYPE_NAMES
    ],
)


@each_dtype
def test_arithmetic_is_float32_or_wider_whatever_the_dtype(subject, dtype):
    rows = subject.size(132, emulated=3)
    logits = recipes.model_like(rows, MEDIUM, salt=1).to(dtype)
    subject.expect_reference(logits, **recipes.mixed_settings(rows))
    edge = row([0, -3], MEDIUM).to(dtype)  # the ratio is 0.013764 at this temperature
    subject.expect_support(edge, {0, 1}, temperature=0.7, min_p=0.01376)
    subject.expect_support(edge, {0}, temperature=0.7, min_p=0.01377)


@each_dtype
def test_every_kind_of_value_is_read_exactly(subject, dtype):
    limits = torch.finfo(dtype)
    cases = [
        ([-inf, limits.min, limits.min], 1),
        ([limits.max, inf], 1),
        ([-2, -1 - limits.eps, -1], 2),
        ([-0.0, 0.0], 0),
        ([0.0, 2**-24, 2**-23], 2),  # subnormal in float16
    ]
    logits = torch.stack([row(values, MEDIUM) for values, _ in cases]).to(dtype)
    subject.expect(logits, [token for _, token in cases], temperature=0.0)
    subject.expect(row([1, nan], MEDIUM).to(dtype), 0, Status.NAN)


@each_dtype
def test_a_tiny_temperature_is_not_rounded_to_the_dtype(subject, dtype):
    subject.expect(row([10, 11, 9], MEDIUM).to(dtype), 1, temperature=1e-40)
    subject.expect_support(row([20, 20, 0], MEDIUM).to(dtype), {0, 1}, temperature=1e-8)
