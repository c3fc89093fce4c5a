"""Whisper runs several loops in one call, on a batch that shrinks, and reads their scores."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

from tokendraw.integrations.transformers import disable, enable  # noqa: E402

NAME, RATE = "openai/whisper-tiny", 16_000


@pytest.fixture(scope="module")
def whisper():
    """The real model, but that it hears a tenth as much at once, which makes it quick."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(NAME)
    encoder = model.model.encoder
    model.config.max_source_positions = encoder.max_source_positions = 150
    positions = encoder.embed_positions.weight[:150]
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(positions)
    return model


def noise(*seconds):
    clips = [
        torch.randn(int(s * RATE), generator=torch.Generator().manual_seed(1)) for s in seconds
    ]
    extract = transformers.WhisperFeatureExtractor.from_pretrained(NAME, chunk_length=3)
    return extract(
        [(clip * 0.1).numpy() for clip in clips], sampling_rate=RATE, return_tensors="pt",
        truncation=False, padding="longest", return_attention_mask=True,
    )  # fmt: skip


def test_whisper_judges_a_text_by_its_real_scores(whisper, monkeypatch):
    means, measure = [], whisper._retrieve_avg_logprobs
    monkeypatch.setattr(
        whisper, "_retrieve_avg_logprobs", lambda *args: means.append(measure(*args)) or means[-1]
    )
    options = {"language": "en", "temperature": 0.0, "logprob_threshold": -1, "max_new_tokens": 4}
    ours = enable(whisper).generate(**noise(3), **options)
    assert torch.equal(ours, disable(whisper).generate(**noise(3), **options))
    assert means[0] == means[1] < 0


def test_each_clip_keeps_its_seed_as_the_batch_shrinks(whisper):
    options = {"language": "en", "temperature": 1.0, "return_timestamps": True, "max_new_tokens": 3}
    clips = noise(3, 3.5)
    together = enable(whisper).generate(**clips, **options, seed=[1, 2], return_segments=True)
    alone = whisper.generate(
        **{name: value[1:] for name, value in clips.items()}, **options, seed=2
    )
    assert len(together["segments"][1]) > len(together["segments"][0])
    assert together["sequences"][1].tolist() == alone[0].tolist()


def test_a_clip_keeps_its_seed_when_it_alone_is_tried_again(whisper, monkeypatch):
    def second_is_poor(self, sequence, outputs, index, *rest):
        return index == 1, False

    options, clips = {"language": "en", "max_new_tokens": 4}, noise(3, 3)
    due = enable(whisper).generate(**clips, **options, temperature=1.0, seed=[1, 2])
    monkeypatch.setattr(type(whisper), "_need_fallback", second_is_poor)
    found = whisper.generate(**clips, **options, temperature=(0.0, 1.0), seed=[1, 2], num_beams=2)
    assert found[1].tolist() == due[1].tolist() != due[0].tolist()
