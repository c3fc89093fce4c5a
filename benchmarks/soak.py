"""Run an engine's loop for a long time, and check that nothing compiles, grows, strays or hangs.

    python benchmarks/soak.py LOGITS.pt [--steps 1000000]
    compute-sanitizer --tool memcheck python benchmarks/soak.py LOGITS.pt --steps 80

A step is a sample and a commit, with penalties, a bias and logprobs. Steps run in stretches,
mostly as replays of a CUDA graph and sometimes eagerly. Between stretches, requests come and go.
The device checks every step itself, so the host seldom waits. `model_logits.py` makes the input.
"""

import argparse
import faulthandler
import math
import random
import sys
import time
from dataclasses import replace

import torch
from model_logits import resize
from torch import Tensor
from workload import SETTINGS, WORST, text_like_ids, with_edits

import tokendraw
from tokendraw import SampleResult, Status
from tokendraw.testing.compilers import compilations
from tokendraw.testing.layouts import LAYOUTS

REQUESTS, MAX_HISTORY, LONGEST_STRETCH = 48, 4096, 250
ROWS, SHARES = (1, 3, 8, 32), (5, 3, 2, 1)  # batch sizes, and how often each one runs
HOSTILE_EVERY, EAGER_EVERY = 25, 50  # in steps, and in stretches
PATIENCE = 300  # seconds without a report that count as a hang
FAULTS = ("id out of range", "wrong status", "-inf drawn", "wrong step")


def hostile_rows(model_rows: Tensor) -> Tensor:
    rows, largest = model_rows[:8].clone(), torch.finfo(model_rows.dtype).max
    rows[0, -1] = math.nan
    rows[1] = -math.inf
    rows[2, ::5000] = math.inf
    rows[3] = 0
    rows[4, :-1] = -math.inf
    rows[5] = torch.randn(rows.shape[1])
    rows[6, ::2], rows[6, 1::2] = -largest, largest
    rows[7] = math.nan
    return rows


def make_pool(model_rows: Tensor) -> Tensor:
    """Two halves: a model's rows, and then the same with every third one hostile."""
    half = model_rows[torch.randint(len(model_rows), (3 * 16,))]
    mixed = half.clone()
    mixed[::3] = hostile_rows(half).repeat(2, 1)
    return torch.cat([half, mixed])


def rows_of(record: SampleResult, rows: slice) -> SampleResult:
    reports = {name: part[rows] for name, part in vars(record.logprobs).items() if part is not None}
    return SampleResult(
        tokens=record.tokens[rows],
        status=record.status[rows],
        logprobs=tokendraw.Logprobs(**reports),
    )


class Engine:
    def __init__(self, pool: Tensor, backend: str | None) -> None:
        self.pool, self.strided_pool = pool, LAYOUTS["odd row stride"](pool)
        self.statuses = torch.where((pool == -math.inf).all(1), Status.EMPTY, Status.OK)
        self.statuses.masked_fill_(pool.isnan().any(1), Status.NAN)
        self.config = tokendraw.SamplerConfig(
            vocab_size=pool.shape[1],
            max_requests=REQUESTS,
            dtypes=[pool.dtype],
            features=("penalties", "bias", "logprobs"),
            max_history=MAX_HISTORY,
        )
        self.sampler = tokendraw.create_sampler(pool.device, self.config, backend=backend)
        self.sampler.warmup()
        self.table = tokendraw.RequestTable(self.config, pool.device, backend=backend)
        self.lengths: dict[int, int] = {}  # by slot; an upper bound, as some steps fail
        self.admitted = 0
        self.faults = torch.zeros(len(FAULTS), dtype=torch.int64, device=pool.device)

    def schedule(self, rows: int, steps: int) -> list[int]:
        """Retire some requests and admit others, then pick slots that have room for `steps`."""
        leaving = {slot for slot, length in self.lengths.items() if length + steps > MAX_HISTORY}
        for slot in self.lengths.keys() & {*leaving, random.randrange(REQUESTS)}:
            self.table.remove(slot)
            del self.lengths[slot]
        while len(self.table) < REQUESTS:
            self._admit()
        slots = random.sample(list(self.lengths), rows)
        for slot in slots:
            self.lengths[slot] += steps
        return [-1 if rows > 1 and random.random() < 0.1 else slot for slot in slots]

    def _admit(self) -> None:
        self.admitted += 1
        vocab, parent = self.config.vocab_size, random.randrange(REQUESTS)
        if self.lengths.get(parent, MAX_HISTORY) < MAX_HISTORY // 2 and random.random() < 0.1:
            self.lengths[self.table.fork(parent, sample_index=self.admitted)] = self.lengths[parent]
            return
        params = WORST if random.random() < 0.004 else random.choice(list(SETTINGS.values()))
        params = with_edits(params, vocab) if random.random() < 0.5 else params
        seed = random.choice([None, random.getrandbits(64)])
        params = replace(params, seed=seed, penalty_window=random.choice([0, 64]))
        prompt = text_like_ids((random.randrange(1000),), vocab)
        self.lengths[self.table.add(params, prompt)] = len(prompt)


class Stretch:
    """Several steps of one batch, each with its own logits and its own part of one record."""

    def __init__(self, engine: Engine, rows: int, steps: int) -> None:
        self.engine, self.rows, self.steps = engine, rows, steps
        device, half = engine.pool.device, len(engine.pool) // 2
        self.batch = engine.table.batch([-1] * rows)
        self.record = SampleResult.empty(steps * rows, device, engine.config)
        self.outs = [rows_of(self.record, slice(i * rows, (i + 1) * rows)) for i in range(steps)]
        starts = [
            random.randrange(half - rows) + half * (step % HOSTILE_EVERY == 0)
            for step in range(steps)
        ]
        self.inputs = [
            (engine.strided_pool if step % 16 == 1 else engine.pool)[start : start + rows]
            for step, start in enumerate(starts)
        ]
        self.sources = (torch.tensor(starts)[:, None] + torch.arange(rows)).to(device)
        self.graph = None
        if device.type == "cuda":
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self._sample_and_check()

    def run(self, *, eagerly: bool) -> None:
        self.engine.table.batch(self.engine.schedule(self.rows, self.steps), out=self.batch)
        if eagerly or self.graph is None:
            self._sample_and_check()
        else:
            self.graph.replay()

    def _sample_and_check(self) -> None:
        engine, batch, vocab = self.engine, self.batch, self.engine.config.vocab_size
        first_steps = batch.steps.clone()
        self.record.tokens.fill_(-1)  # so that a row that is never written shows
        for logits, out in zip(self.inputs, self.outs, strict=True):
            engine.table.commit(batch, engine.sampler.sample(logits, batch, out=out))

        tokens, status = (t.view_as(self.sources) for t in (self.record.tokens, self.record.status))
        listed, real = self.record.logprobs.top_ids, batch.slots >= 0
        drawn, in_range = real & (status == Status.OK), tokens.clamp(0, vocab - 1)
        counts = (
            (tokens != in_range).sum() + ((listed < -1) | (listed >= vocab)).sum(),
            (status != engine.statuses[self.sources] * real).sum(),
            (drawn & (engine.pool[self.sources, in_range] == -math.inf)).sum(),
            (real & (batch.steps - first_steps != drawn.sum(0))).sum(),
        )
        engine.faults += torch.stack(counts)


def device_memory(device: torch.device) -> tuple[int, int]:
    """The bytes in tensors, and those that the allocator holds."""
    if device.type != "cuda":
        return 0, 0
    return torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)


def soak(engine: Engine, steps: int) -> bool:
    length = max(2, min(LONGEST_STRETCH, steps // (2 * len(ROWS))))
    stretches = [Stretch(engine, rows, length) for rows in ROWS]
    for stretch in stretches:  # the allocator's pools reach their size
        stretch.run(eagerly=True)
        stretch.run(eagerly=False)
    before, start = device_memory(engine.pool.device), time.perf_counter()
    turns = max(2 * len(ROWS), -(-steps // length))
    for turn in range(2 * len(ROWS), turns):
        random.choices(stretches, SHARES)[0].run(eagerly=turn % EAGER_EVERY == 0)
        if (turn + 1) % -(-turns // 10) == 0:
            progress = f"{(turn + 1) * length:,} steps, {int(engine.faults.sum())} faults"
            print(f"{progress}, {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)
            faulthandler.dump_traceback_later(PATIENCE, exit=True)
    faults = dict(zip(FAULTS, engine.faults.tolist(), strict=True))
    after = device_memory(engine.pool.device)
    print(f"{turns * length:,} steps, {engine.admitted:,} requests, faults: {faults}")
    print(f"device memory (allocated, reserved): {before} before, {after} after")
    return not any(faults.values()) and after[0] <= before[0] and after[1] <= before[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("logits")
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--vocab", type=int, default=151_936)
    parser.add_argument("--device", default="cuda", help="any other runs every step eagerly")
    parser.add_argument("--backend", help="default: the best one for the device")
    args = parser.parse_args()

    random.seed(0)
    torch.manual_seed(0)
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    pool = make_pool(resize(torch.load(args.logits), args.vocab).bfloat16())
    engine = Engine(pool.to(args.device), args.backend)
    with compilations() as compiled:
        sound = soak(engine, args.steps)
    print(f"compiled after warm-up: {compiled or 'nothing'}")
    print("passed" if sound and not compiled else "FAILED")
    return int(not sound or bool(compiled))


if __name__ == "__main__":
    sys.exit(main())
