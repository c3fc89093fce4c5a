"""All the features that a backend declares, mixed in one batch."""

from dataclasses import replace

import pytest
import torch

from ... import BackendError, RequestTable, SamplingParams, Watermark
from ...interface.features import EXTENSIONS, FEATURES, LIBRARY_FEATURES
from .. import recipes
from ..engine import Engine
from ..judge import Judge, parts
from ..layouts import LAYOUTS
from ..setups import SETUPS, VOCAB
from ..traffic import Traffic

pytestmark = pytest.mark.tokendraw_capability("mixed features")


def _engine(subject, setup):
    engine = Engine(subject, setup)
    if not engine.config.features:
        pytest.skip(f"{subject.name} declares none of these features")
    return engine


@pytest.mark.parametrize("setup", SETUPS)
def test_a_run_of_mixed_requests_equals_the_references(subject, setup):
    engine = _engine(subject, setup)
    config, device, traffic = engine.config, engine.device, Traffic(engine.config, seed=len(setup))
    twin = RequestTable(config, device, backend="reference")  # so that commits are checked too
    requests = {}

    def admit():
        request = traffic.request()
        slot = engine.add(**request)
        requests[slot] = dict(request)
        history = request.pop("prompt"), request.pop("output")
        assert twin.add(SamplingParams(**request), *history) == slot

    for _ in range(subject.size(20, emulated=2, accelerator=60)):
        admit()
    for turn in range(subject.size(6, emulated=2, accelerator=12)):
        slots = list(requests)[::-1] + [-1] * (turn % 3 == 2)
        options, rows, proposal = {}, len(slots), None
        dtype = config.dtypes[turn // 2 % len(config.dtypes)]
        if engine.has("speculation") and turn % 2:
            options["drafts"], options["draft_counts"] = traffic.drafts(len(slots))
            rows += sum(options["draft_counts"])
            if engine.has("rejection") and turn % 6 != 3:
                proposal = traffic.logits(len(slots) * config.max_drafts).to(device, dtype)
                proposal = proposal.unflatten(0, (len(slots), -1))
        options |= traffic.by_row(rows)
        options = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
        layout = list(LAYOUTS.values())[turn % len(LAYOUTS)]
        logits = layout(traffic.logits(rows).to(device, dtype))
        batch, twin_batch = engine.table.batch(slots, **options), twin.batch(slots, **options)
        if "drafts" in options:
            result = engine.sampler.verify(logits, batch, draft_logits=proposal)
        else:
            result = engine.sampler.sample(logits, batch)
        for row, fault in Judge(config, logits, twin_batch, proposal).faults(result).items():
            request = requests.get(int(batch.slots[row]))
            raise AssertionError(f"turn {turn}, row {row}, {dtype}: {fault}\n{request!s:.2000}")
        engine.table.commit(batch, result)
        twin.commit(twin_batch, result)
        assert batch.steps.tolist() == twin_batch.steps.tolist()

        leaving, parent = slots[0], slots[1]
        for table in (engine.table, twin):
            table.remove(leaving)
        del requests[leaving]
        if turn % 2:
            requests[engine.fork(parent, turn + 4)] = requests[parent] | {"sample_index": turn + 4}
            twin.fork(parent, sample_index=turn + 4)
        else:
            admit()


def test_a_row_is_the_same_alone_and_in_a_batch_bit_for_bit(subject):
    engine = _engine(subject, "everything")
    traffic, rows = Traffic(engine.config, seed=1), subject.size(24, emulated=2)
    slots, logits = [engine.add(**traffic.request()) for _ in range(rows)], traffic.logits(rows)
    together = parts(engine.sample(slots, logits))
    for row, slot in enumerate(slots):
        for name, alone in parts(engine.sample([slot], logits[row])).items():
            found = together[name][row : row + 1]
            torch.testing.assert_close(found, alone, rtol=0, atol=0, equal_nan=True, msg=name)


def test_listing_features_changes_no_token(subject):
    engine, rows = _engine(subject, "everything"), subject.size(64, emulated=3)
    logits, settings = recipes.model_like(rows, VOCAB), recipes.mixed_settings(rows)
    settings["step"] = [0] * rows
    requests = [{k: v[row] for k, v in settings.items() if k != "step"} for row in range(rows)]
    tokens = engine.advance([engine.add(**request) for request in requests], logits)
    assert tokens == subject.tokens(logits, **settings)


def test_asking_for_logprobs_or_masks_changes_no_token(subject):
    quiet, reporting = Engine(subject, "edits"), Engine(subject, "everything")
    if not (reporting.has("logprobs") or reporting.has("masks")):
        pytest.skip(f"{subject.name} declares neither logprobs nor masks")
    traffic, rows = Traffic(quiet.config, seed=2), subject.size(64, emulated=3)
    requests, logits = [traffic.request() for _ in range(rows)], traffic.logits(rows)
    asking = {"logprobs": 5} if reporting.has("logprobs") else {}
    due = quiet.sample([quiet.add(**request) for request in requests], logits)
    found = reporting.sample([reporting.add(**request, **asking) for request in requests], logits)
    assert found.tokens.tolist() == due.tokens.tolist()


def test_a_feature_that_the_backend_does_not_declare_is_refused_at_creation(subject):
    undeclared = {*FEATURES, *EXTENSIONS} - {*subject.target.record.features, *LIBRARY_FEATURES}
    if not undeclared:
        pytest.skip(f"{subject.name} declares every feature")
    implying = {
        "watermark": {"watermark": Watermark(key=1)},
        "orders": {"order": "llama.cpp"},
        "custom_orders": {"order": ["top_p", "top_k"]},
        "vllm_logprobs": {"features": ["logprobs"], "logprobs_mode": "vllm:raw_logprobs"},
    }
    for feature in undeclared:
        with pytest.raises(BackendError, match=feature):
            subject.create(VOCAB, **implying.get(feature, {"features": [feature]}))


def test_a_feature_that_the_config_does_not_list_is_refused_in_a_batch(subject):
    logits, batch = torch.zeros(1, recipes.SMALL, device=subject.device), subject.batch(1)
    for name, tensor in {
        "grammar_mask": torch.zeros(1, 2, dtype=torch.int32),
        "forced_tokens": torch.tensor([1]),
        "watermark_skip": torch.tensor([True]),
        "logprobs": torch.tensor([1], dtype=torch.int32),
    }.items():
        with pytest.raises(ValueError, match=f"{name} needs the feature"):
            asking = replace(batch, **{name: tensor.to(subject.device)})
            subject.sampler(recipes.SMALL).sample(logits, asking)
