"""A thousand seeded requests through a scheduler that does all it can to disturb them."""

import random
from collections import Counter
from functools import cache

import pytest
import torch

import tokendraw
from tokendraw import RequestTable, SamplerConfig, SamplingParams
from tokendraw.backends.gaudi import SeededGenerator, random_sample
from tokendraw.backends.gaudi.sampler import GaudiSampler

pytestmark = pytest.mark.gaudi

REQUESTS, OUTPUT, VOCAB, MOST_RUNNING = 1000, 3, 70, 256
# Logits by the last token, so that one wrong token spoils the rest.
MODEL = torch.randn(VOCAB, VOCAB, generator=torch.Generator().manual_seed(0)).mul(4).round() / 2
PROBS = MODEL.softmax(1)
_dice = random.Random(0)
SEEDS = [_dice.getrandbits(64) for _ in range(REQUESTS)]
PROMPTS = [_dice.choices(range(VOCAB), k=_dice.randint(1, 12)) for _ in range(REQUESTS)]
FILTERS = {
    "temperature": _dice.choices([0, 0.7, 1, 2], k=REQUESTS),
    "top_k": _dice.choices([0, 5, 30], k=REQUESTS),
    "top_p": _dice.choices([1, 0.9, 0.5], k=REQUESTS),
    "min_p": _dice.choices([0, 0.05], k=REQUESTS),
}


def serve(admit, release, draw):
    """Each request's text, under random arrival, chunked prefill, preemption and padding."""
    dice, events = random.Random(1), Counter()
    texts, waiting = [list(prompt) for prompt in PROMPTS], list(range(REQUESTS))
    handles, unread = {}, {}
    while waiting or handles:
        dice.shuffle(waiting)
        for _ in range(min(dice.randint(1, 150), len(waiting), MOST_RUNNING - len(handles))):
            request = waiting.pop()
            handles[request], unread[request] = admit(request, texts[request]), len(texts[request])
        running = dice.sample(list(handles), len(handles))
        for request in running:
            unread[request] -= dice.randint(2, 16)
        kept = [unread[request] <= 0 for request in running]
        padding = min(-len(running) % 32, MOST_RUNNING - len(running))
        rows = running + running[:1] * padding
        last = torch.tensor([texts[request][-1] for request in rows])
        tokens = draw([handles[request] for request in rows], last, kept)
        events.update(padded=padding, discarded=kept.count(False))
        for request, token, keep in zip(running, tokens, kept, strict=False):
            texts[request] += [token] * keep
            if len(texts[request]) == len(PROMPTS[request]) + OUTPUT:
                release(handles.pop(request))
            elif dice.random() < 0.1:
                release(handles.pop(request))
                waiting.append(request)
                events.update(preempted=1)
    assert min(events[name] for name in ("padded", "discarded", "preempted")) > 100
    return texts


def reference_texts(**filters):
    texts = [list(prompt) for prompt in PROMPTS]
    for _ in range(OUTPUT):
        logits, steps = MODEL[[text[-1] for text in texts]], [len(text) for text in texts]
        result = tokendraw.sample(logits, seed=SEEDS, step=steps, backend="reference", **filters)
        for text, token in zip(texts, result.tokens.tolist(), strict=True):
            text.append(token)
    return texts


@cache
def texts_alone(device):
    texts = [list(prompt) for prompt in PROMPTS]
    for seed, text in zip(SEEDS, texts, strict=True):
        generators = {0: SeededGenerator(seed, step=len(text))}
        for _ in range(OUTPUT):
            text += random_sample(PROBS[text[-1:]].to(device), generators).tolist()
    return texts


@cache
def texts_alone_in_a_table(device):
    """By request. Without a card, one-row calls are slow enough to take only every eighth."""
    config = SamplerConfig(vocab_size=VOCAB, max_requests=1)
    table, sampler = RequestTable(config, device, backend="portable"), GaudiSampler(device, config)
    texts = {i: list(PROMPTS[i]) for i in range(0, REQUESTS, 1 if device.type == "hpu" else 8)}
    for request, text in texts.items():
        batch = table.batch([table.add(params_of(request), text)])
        for _ in range(OUTPUT):
            result = sampler.sample(MODEL[text[-1:]].to(device), batch)
            table.commit(batch, result)
            text += result.tokens.tolist()
        table.remove(0)
    return texts


def params_of(request):
    return SamplingParams(seed=SEEDS[request], **{k: v[request] for k, v in FILTERS.items()})


def test_with_generators_each_gets_its_text_alone_and_the_references(card):
    def draw(generators, last, kept):
        probs = PROBS[last].to(card.device)
        with card.scope:
            tokens = random_sample(probs, dict(enumerate(generators)))
        for generator, keep in zip(generators, kept, strict=False):
            if not keep:
                generator.rewind()
        return tokens.tolist()

    texts = serve(lambda i, text: SeededGenerator(SEEDS[i], len(text)), lambda _: None, draw)
    assert texts == texts_alone(card.device)
    assert texts == reference_texts()


def test_with_a_table_and_every_setting_each_gets_its_text_alone_and_the_references(card):
    config = SamplerConfig(vocab_size=VOCAB, max_requests=MOST_RUNNING)
    with card.scope:
        table = RequestTable(config, card.device, backend=card.backend)
        sampler = tokendraw.create_sampler(card.device, config, backend=card.backend)

    def admit(i, text):
        with card.scope:
            return table.add(params_of(i), PROMPTS[i], text[len(PROMPTS[i]) :])

    def draw(slots, last, kept):
        logits = MODEL[last].to(card.device)
        mask = torch.tensor(kept + kept[:1] * (len(slots) - len(kept)), device=card.device)
        with card.scope:
            batch = table.batch(slots)
            result = sampler.sample(logits, batch)
            table.commit(batch, result, mask)
        return result.check().tokens.tolist()

    texts, alone = serve(admit, table.remove, draw), texts_alone_in_a_table(card.device)
    assert {request: texts[request] for request in alone} == alone
    assert texts == reference_texts(**FILTERS)
