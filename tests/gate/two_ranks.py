"""One of two processes that are given different things. It prints what it was told."""

import faulthandler
import json
import sys
from dataclasses import replace

import torch
import torch.distributed as dist

from tokendraw import BackendError, RequestTable, SamplerConfig, SamplingParams, Watermark
from tokendraw.vocab_parallel import VocabParallelSampler

PLAIN = SamplerConfig(vocab_size=40, max_requests=4, max_history=8)
KEY = 987_654_321_987


def main(rank, store):
    faulthandler.dump_traceback_later(300, exit=True)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)

    def create(config=PLAIN, **arguments):
        return VocabParallelSampler("cpu", config, max_top_k=1, backend="portable", **arguments)

    def marked(**settings):
        return replace(PLAIN, watermark=Watermark(**{"key": KEY} | settings))

    def draw(sampler, rows=2, change=lambda logits: logits, key=None):
        table = RequestTable(sampler.config, "cpu", backend="portable")
        if key is not None:
            table.rotate_watermark_key(key)
        batch = table.batch([table.add(SamplingParams(temperature=0), [1]) for _ in range(rows)])
        if key is not None:
            batch = table.batch([table.add(SamplingParams(), [1]) for _ in range(rows)])
        logits = 100 * torch.eye(40)[[27] * rows].chunk(2, 1)[rank]
        return sampler.sample(change(logits), batch).tokens.tolist()

    plain, keyed = create(), create(marked())
    cases = {
        "rows": lambda: draw(plain, 4 - rank),
        "no rows": lambda: draw(plain, rank),
        "dtype": lambda: draw(plain, change=lambda logits: logits.half() if rank else logits),
        "one refusal": lambda: draw(plain, change=lambda logits: logits[:, rank:]),
        "rotated key": lambda: draw(keyed, key=KEY + rank),
        "key": lambda: create(marked(key=KEY + rank)),
        "context": lambda: create(marked(context_width=2 + rank)),
        "prf": lambda: create(marked(prf=lambda key, contexts, ids: (ids + 1 + rank) / 50)),
        "order": lambda: create(replace(PLAIN, order=["vllm", "llama.cpp"][rank])),
        "one bad argument": lambda: create(columns=20 - 30 * rank),
        "one lacking feature": lambda: create(replace(PLAIN, features=["masks"] * rank)),
        "afterwards": lambda: [draw(plain), draw(keyed, key=KEY + 5)],
    }
    told = {}
    for name, case in cases.items():
        try:
            told[name] = str(case())
        except (ValueError, BackendError) as error:
            told[name] = f"{type(error).__name__}: {error}"
    print(json.dumps(told))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
