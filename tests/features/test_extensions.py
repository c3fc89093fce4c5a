"""The settings that a backend written for 0.1.0 cannot know."""

from dataclasses import replace

import pytest
import torch

import tokendraw
from tokendraw import BackendError, RequestTable, SamplerConfig, SamplingParams
from tokendraw.interface.features import FEATURES

SETTINGS = {
    "thinking_message": {"thinking_message_ids": [3]},
    "dry_sequences": {"dry_multiplier": 1, "dry_breaker_sequences": [[1, 2]]},
    "xtc_spared": {"xtc_probability": 1, "xtc_spared_ids": [0]},
}


@pytest.fixture
def older_backend():
    class Plugin:
        @tokendraw.hookimpl
        def tokendraw_backends(self):
            return [record]

    reference = tokendraw.select_backend("cpu", backend="reference")
    record, plugin = replace(reference, name="older", features=FEATURES), Plugin()
    tokendraw.register(plugin)
    yield record.name
    tokendraw.unregister(plugin)


@pytest.mark.parametrize("feature", SETTINGS)
def test_an_older_backend_is_refused_them(older_backend, feature):
    with pytest.raises(BackendError, match=f"does not support {feature}"):
        tokendraw.sample(torch.zeros(1, 4), backend=older_backend, **SETTINGS[feature])
    config = SamplerConfig(vocab_size=4, features=["constraints", "dry", "filters"])
    table = RequestTable(config, "cpu", backend=older_backend)
    with pytest.raises(ValueError, match=f"needs the feature '{feature}'"):
        table.add(SamplingParams(**SETTINGS[feature]))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"thinking_message_ids": [7, 3, 4]}, "holds thinking_end_ids"),
        ({"thinking_message_ids": [1, 7]}, "holds thinking_start_ids"),
        ({"thinking_message_ids": [7] * 97}, "at most 96"),
        ({"dry_breaker_sequences": [[1, 2]] * 129}, "at most 128"),
        ({"dry_breaker_sequences": [1, 2]}, "must be a list"),
        ({"xtc_spared_ids": range(65)}, "at most 64"),
    ],
)
def test_what_cannot_be_followed_is_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        SamplingParams(thinking_start_ids=[1], thinking_end_ids=[3, 4], **settings)


@pytest.mark.parametrize("feature", SETTINGS)
def test_their_ids_must_lie_in_the_vocabulary(feature):
    name = list(SETTINGS[feature])[-1]
    with pytest.raises(ValueError, match=f"{name} holds 4"):
        tokendraw.sample(torch.zeros(1, 4), **{name: [[1, 4]] if "sequences" in name else [4]})
