"""Prints what a warm-up reports, what it compiles, and what a random mix of calls then compiles."""

import json
import random
import sys

import torch
import triton  # noqa: F401  (only a compiler that is loaded can be watched)
from cuda_engine import DEVICE, Engine, model_logits

from tokendraw import SampleResult
from tokendraw.testing.compilers import compilations
from tokendraw.testing.layouts import LAYOUTS

CALLS = 500
ROWS = (1, 1, 2, 3, 15, 16, 17, 32, 63, 127, 128, 160)  # Triton specialises on 1 and on 16s
PADDING = (0, 0, 1, 7, 16, 128)


def mix(engine):
    dice, table, rows = random.Random(0), engine.table, model_logits(max(ROWS))
    for call in range(CALLS):
        place = dice.randrange(len(engine.slots))
        table.remove(engine.slots[place])
        engine.slots[place] = engine.add(call)
        slots = dice.sample([*engine.slots, -1, -1], dice.choice(ROWS))
        logits = torch.nn.functional.pad(rows[: len(slots)], (0, dice.choice(PADDING)))
        logits = dice.choice([*LAYOUTS.values()])(logits.to(dice.choice(engine.config.dtypes)))
        batch = table.batch(slots)
        out = dice.choice([None, SampleResult.empty(len(slots), DEVICE, engine.config)])
        mask = dice.choice([None, torch.rand(len(slots), device=DEVICE) < 0.5])
        table.commit(batch, engine.sampler.sample(logits, batch, out=out).check(), mask)


if __name__ == "__main__":
    with compilations() as warming:
        engine = Engine(sys.argv[1], rows=max(ROWS))
    with compilations() as later:
        mix(engine)
    print(json.dumps({"reported": engine.report.variants, "warming": warming, "later": later}))
