"""Random traffic that the ranks and the single-device reference both play, from one seed."""

import math
import random
from dataclasses import dataclass, field

import torch

from tokendraw import RequestTable, SamplerConfig, SamplingParams, Watermark
from tokendraw.interface.features import EXTENSIONS

VOCAB, ROWS, STEPS = 1003, 64, 2
EDITS = ["penalties", "bias", "constraints", "grammar", "forcing", "dry"]
ALL = [*EDITS, *EXTENSIONS, "filters", "entropy"]

# Columns by rank. None starts at a multiple of 64, and a rank may hold one id, none, or padding.
SPLITS = {
    1: [[1003]],
    2: [[502, 502], [1, 1100]],
    3: [[333, 0, 670], [500, 510, 20]],
    4: [[251, 251, 251, 251], [70, 611, 5, 400]],
}


@dataclass(frozen=True)
class Case:
    config: dict = field(default_factory=dict)
    max_top_k: int | None = None
    dtype: torch.dtype = torch.float32


def _reporting(order, mode):
    return {"features": ALL, "order": order, "logprobs_mode": mode}


_MARKED = {"watermark": Watermark(key=2**63 + 5, context_width=2, alpha=0.4)}
CASES = {
    "search": Case(dtype=torch.bfloat16),
    "search-edits": Case({"features": ["penalties", "bias", "logprobs"]}, dtype=torch.bfloat16),
    "search-vllm": Case(_reporting("vllm", "processed")),
    "search-transformers": Case(_reporting("transformers", "temperature")),
    "search-llama.cpp": Case(_reporting("llama.cpp", "processed")),
    "search-watermark": Case(_MARKED, dtype=torch.float16),
    "shortlist": Case({"features": ["entropy"]}, 50, torch.bfloat16),
    "shortlist-vllm": Case(_reporting("vllm", "temperature"), 50),
    "shortlist-transformers": Case(_reporting("transformers", "raw"), 50),
    "shortlist-llama.cpp": Case(_reporting("llama.cpp", "processed"), 50),
    "shortlist-watermark": Case(_MARKED, 50, torch.float16),
}


def config_of(case):
    sizes = {"vocab_size": VOCAB, "max_requests": ROWS, "max_history": 100}
    return SamplerConfig(**sizes, dtypes=[case.dtype], **case.config)


def _logits(rng, generator, hot):
    row = torch.randn(VOCAB, generator=generator)
    kind = rng.choice(["flat", "peaked"] * 3 + ["ties", "equal", "sparse", "inf", "nan", "empty"])
    if kind == "peaked":
        row[hot] += 7
    elif kind == "ties":
        row = row.round()
    elif kind == "equal":
        row = row * 0.0  # of both signs
    elif kind == "sparse":
        row[row < 2.3] = -math.inf
    elif kind == "inf":
        row[hot] = math.inf
    elif kind == "nan":
        row[hot[0]] = math.nan
    elif kind == "empty":
        row[:] = -math.inf
    return row


def _params(case, features, rng, hot):
    pick = rng.choice

    def ids(count):
        return [pick([*hot, rng.randrange(VOCAB), rng.randrange(VOCAB)]) for _ in range(count)]

    top_k = pick([0, 0, 0, 1, 2, 7, 50, 50] + ([] if case.max_top_k else [300, 900]))
    any_cutoff = top_k or not case.max_top_k
    settings = {
        "temperature": pick([0, 1e-8, 0.3, 0.7, 0.7, 1, 1, 2]),
        "top_k": top_k,
        "top_p": pick([1, 1, 0.97, 0.9, 0.5, 0]) if any_cutoff else 1,
        "min_p": pick([0, 0, 0, 0.3, 0.05]),
        "seed": pick([None, rng.getrandbits(64)]),
        "sample_index": pick([0, 3]),
    }
    options = {
        "penalties": [
            {"repetition_penalty": 1.3, "penalty_window": pick([0, 5])},
            {"frequency_penalty": pick([0.3, -0.2]), "presence_penalty": 0.5},
        ],
        "bias": [{"logit_bias": {token: rng.uniform(-5, 5) for token in ids(20)}}],
        "constraints": [
            {"allowed_token_ids": ids(pick([2, 300]))},
            {"banned_token_ids": ids(2), "banned_sequences": [ids(2) for _ in range(9)]},
            {"no_repeat_ngram_size": 2, "min_tokens": 11, "stop_token_ids": ids(2)},
            {"thinking_budget": 4, "thinking_start_ids": hot[:2], "thinking_end_ids": ids(2)},
        ],
        "dry": [{"dry_multiplier": 0.8, "dry_allowed_length": 1}],
        "filters": [
            {"top_n_sigma": 0 if case.max_top_k else pick([0.6, 2.3])},
            {"typical_p": pick([0.23, 0.9])},
            {"epsilon_cutoff": pick([7e-4, 0.03])},
            {"eta_cutoff": pick([7e-4, 0.03])},
            {"xtc_probability": 0.7, "xtc_threshold": pick([0.11, 0.013])},
        ]
        if any_cutoff
        else [],
    }
    for feature in features:
        for option in options.get(feature, []):
            settings |= option if rng.random() < 0.25 else {}
    if "thinking_budget" in settings and "thinking_message" in features:
        markers = {*settings["thinking_start_ids"], *settings["thinking_end_ids"]}
        settings["thinking_message_ids"] = [token for token in ids(3) if token not in markers]
    if "dry_sequences" in features:
        settings["dry_breaker_sequences"] = [ids(2) for _ in range(9)]
    if "xtc_spared" in features:
        settings["xtc_spared_ids"] = ids(pick([0, 2, 6]))
    if "logprobs" in features and rng.random() < 0.9:
        settings |= {"logprobs": pick([0, 5, 20]), "logprob_token_ids": ids(3)}
    return SamplingParams(**settings)


def play(case, seed, device, sample, rank=0):
    """The result of each step. Only rank 0 gives unseeded requests the seeds of the reference."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    torch.manual_seed(rank)
    config = config_of(case)
    table, hot = RequestTable(config, device), rng.sample(range(VOCAB), 6)
    for _ in range(ROWS):
        prompt, output = (rng.choices(hot, k=rng.choice([0, 10, 30])) for _ in range(2))
        table.add(_params(case, config.features, rng, hot), prompt, output)
    results = []
    for _ in range(STEPS):
        logits = torch.stack([_logits(rng, generator, hot) for _ in range(ROWS)])
        by_row = {}
        if "grammar" in config.features:
            words = torch.randint(-(2**31), 2**31, (ROWS, 32), generator=generator).int()
            words[ROWS // 4 :] = -1
            forced = [rng.choice([-1] * 15 + [hot[0], VOCAB]) for _ in range(ROWS)]
            by_row = {"grammar_mask": words, "forced_tokens": torch.tensor(forced)}
        slots = [-1, *rng.sample(range(ROWS), ROWS - 1)]
        batch = table.batch(slots, **{name: rows.to(device) for name, rows in by_row.items()})
        batch.steps[1] = -1
        result = sample(logits.to(device, case.dtype), batch)
        table.commit(batch, result)
        found = {"tokens": result.tokens, "status": result.status}
        found |= vars(result.logprobs) if result.logprobs else {}
        results.append({name: part.cpu() for name, part in found.items() if part is not None})
    return results
