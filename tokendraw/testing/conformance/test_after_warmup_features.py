"""This file's name sorts ahead of the features' tests, which would compile what was forgotten."""

import random

import pytest

from ..compilers import compilations
from ..engine import Engine
from ..layouts import LAYOUTS
from ..setups import SETUPS
from ..traffic import Traffic

pytestmark = pytest.mark.tokendraw_capability("warm-up")


@pytest.mark.parametrize("setup", SETUPS)
def test_no_feature_compiles_anything_after_warmup(subject, setup):
    if subject.target.emulated:
        pytest.skip("an emulation does not run the hardware's compiler")
    engine = Engine(subject, setup)
    if not engine.config.features:
        pytest.skip(f"{subject.name} declares none of these features")
    engine.sampler.warmup()

    config, dice, layouts = engine.config, random.Random(0), list(LAYOUTS.values())
    traffic = Traffic(config, seed=3)
    with compilations() as compiled:
        engine.advance([engine.add()], engine.row([0]).to(subject.model_dtype))
        for turn in range(14):
            if config.watermark:
                engine.table.rotate_watermark_key(dice.choice([0, 1, 16, 2**32, 2**64 - 1]))
            # Compilers specialise on sizes of 1 and on multiples of 16.
            slots = [engine.add(**traffic.request()) for _ in range(dice.choice([1, 1, 2, 3, 16]))]
            dtype, layout = dice.choice(config.dtypes), layouts[turn % len(layouts)]
            width = dice.randint(1, config.max_drafts) if engine.has("speculation") else 0
            drafts = traffic.drafts(len(slots))[0][:, :width].contiguous()
            rows = len(slots) * (1 + width * (turn % 2))
            logits = layout(traffic.logits(rows).to(engine.device, dtype))
            options = {k: v for k, v in traffic.by_row(rows).items() if dice.random() < 0.5}
            if rows > len(slots):
                if engine.has("rejection") and dice.random() < 0.7:
                    proposal = traffic.logits(drafts.numel()).unflatten(0, drafts.shape)
                    options["draft_logits"] = proposal.to(dice.choice([dtype, proposal.dtype]))
                engine.verify(slots, logits, drafts, **options)
            else:
                if width:
                    engine.sample(slots, logits, drafts=drafts, ahead=width)
                batch = engine.batch(slots, **options)
                mask = batch.slots >= 0 if dice.random() < 0.5 else None
                engine.table.commit(batch, engine.sampler.sample(logits, batch), mask)
            engine.remove(slots)
    assert not compiled, f"compiled after warm-up: {compiled}"
