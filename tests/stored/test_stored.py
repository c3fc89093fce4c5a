"""What a release stored opens, and means what it meant. `write_stored.py` wrote the files."""

import json
import pickle
import pkgutil
from dataclasses import fields, replace
from pathlib import Path

import pytest
import torch
import write_stored as written

import tokendraw
from tokendraw import SamplerConfig, SamplingParams, Watermark
from tokendraw.interface.generator import SeededGenerator
from tokendraw.testing.judge import parts

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("*/marked.json"))
LOADERS = {
    "records.pickle": lambda path: pickle.loads(path.read_bytes()),
    "records.pt": lambda path: torch.load(path, weights_only=False),
}


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture(params=LOADERS)
def stored(request, folder):
    return LOADERS[request.param](folder / request.param)


def test_the_first_releases_files_are_here():
    assert FOLDERS[0].name == "0.1.0"


def test_settings_and_configs_equal_those_made_today(stored):
    mark = Watermark(**written.MARKS["two keys"])
    for name, due in {
        "params": SamplingParams(**written.SETTINGS),
        "default params": SamplingParams(),
        "config": SamplerConfig(**written.CONFIG),
        "marked config": SamplerConfig(vocab_size=written.VOCAB, watermark=mark),
    }.items():
        found = stored[name]
        assert found == due == replace(found), name
        assert repr(found) == repr(due)
        assert all(hasattr(found, field.name) for field in fields(due))


def test_stored_settings_draw_the_stored_results(stored):
    sampled, verified = written.draws(stored["config"], stored["params"])
    old = stored["verification"].check()
    torch.testing.assert_close(parts(sampled), parts(stored["result"].check()), equal_nan=True)
    torch.testing.assert_close(parts(verified.rows), parts(old.rows), equal_nan=True)
    assert torch.equal(verified.tokens, old.tokens) and torch.equal(verified.counts, old.counts)


def test_stored_masks_give_their_lists_and_scores(stored):
    masks, lists, tokens = stored["masks"], stored["mask lists"], stored["result"].tokens
    assert masks.counts[0] > masks.token_ids.shape[1] > masks.counts[1]  # both forms are in use
    assert [row.nonzero()[:, 0].tolist() for row in masks.to_dense()] == lists.tolist()
    assert tokendraw.HostMasks(masks).lists().tolist() == lists.tolist()
    first, second = (tokendraw.score(written.logits(2), tokens, masks=m) for m in (masks, lists))
    assert torch.equal(first, second) and first.isfinite().all()


def test_stored_samplers_draw_from_a_stored_batch(stored):
    for sampler in stored["samplers"].values():
        drawn = sampler.sample(written.logits(2), stored["batch"])
        assert drawn.tokens.tolist() == stored["tokens of batch"]


def test_a_stored_result_serves_as_out(stored):
    config, out = stored["config"], stored["result"]
    table = tokendraw.RequestTable(config, "cpu", backend="reference")
    batch = table.batch([table.add(SamplingParams(temperature=0)), -1])
    sampler = tokendraw.create_sampler("cpu", config, backend="reference")
    assert sampler.sample(torch.eye(written.VOCAB)[[6, 7]], batch, out=out).tokens.tolist() == [
        6,
        0,
    ]


def test_a_stored_generator_goes_on_where_it_was(stored):
    due = torch.rand(3, generator=written.generator())
    for found in (stored["generator"], SeededGenerator(0).set_state(stored["generator state"])):
        assert (found.initial_seed(), found.step) == (2**64 - 3, 70_000)
        assert torch.equal(torch.rand(3, generator=found), due)


def test_a_stored_error_keeps_its_rows(stored):
    assert (str(stored["error"]), stored["error"].rows) == ("row 1 failed", {1: 1})


@pytest.mark.parametrize("name", written.MARKS)
def test_marked_text_is_detected_as_before_and_written_again(folder, name):
    text = json.loads((folder / "marked.json").read_text())[name]
    mark = Watermark(**written.MARKS[name])
    found = tokendraw.detect(text["ids"], mark).p_value
    assert found == pytest.approx(text["p_value"], rel=1e-6, abs=0) and found < 1e-9
    assert written.marked_ids(mark) == text["ids"]


@pytest.mark.parametrize(
    "path", ["ranks.Traffic", "ranks.RankError", "sampler.VocabParallelSampler", "slices.Slice"]
)
def test_a_pickle_finds_the_vocabulary_parallel_classes_where_they_were(path):
    module, name = path.split(".")
    stored = f"ctokendraw.integrations.vocab_parallel.{module}\n{name}\n.".encode()
    assert pickle.loads(stored) is pkgutil.resolve_name(f"tokendraw.vocab_parallel.{path}")
