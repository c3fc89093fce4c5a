"""Time SGLang's sampler against the plugin's on a GPU, through the call that its scheduler makes.

    python benchmarks/sglang_sampler.py .peers/logits.pt

A call's wall time includes its Python, since SGLang samples outside its CUDA graphs. Its GPU time
is the profiler's sum over its kernels. Seeded tokens are checked against the reference.
"""

import argparse
import statistics
import time
from itertools import cycle

import torch
from sglang.srt.layers.sampler import Sampler
from sglang_step import Step, start
from torch import Tensor

import tokendraw
from tokendraw.integrations.sglang.sampler import TokendrawSampler

INPUTS = 8
TOP_P = {"temperature": 0.7, "top_p": 0.9}
TOP_K = TOP_P | {"top_k": 50}
# The sampling parameters, whether each request has a seed, and its reports.
CASES = {
    "unseeded": (TOP_P, False, {}),
    "seeded": (TOP_P, True, {}),
    "changing": (TOP_P, False, {}),  # every call has other requests than the last
    "top-k": (TOP_K, False, {}),
    "logprobs": (TOP_P, False, {"return_logprob": True, "top_logprobs_num": 5}),
    "masks": (TOP_K, False, {"return_logprob": True, "return_sampling_mask": True}),
    "greedy": ({"temperature": 0}, False, {}),
}


class Cell:
    def __init__(self, case: str, model_rows: Tensor, rows: int) -> None:
        self.settings, self.seeded, reports = CASES[case]
        device = model_rows.device
        seeds = [{"sampling_seed": row} if self.seeded else {} for row in range(rows)]
        requests = [self.settings | seed | reports for seed in seeds]
        batches = range(2 if case == "changing" else 1)
        self.steps = cycle([Step(requests, model_rows.shape[1], device.type) for _ in batches])
        self.source = model_rows[torch.randint(len(model_rows), (INPUTS, rows), device=device)]
        self.logits = self.source.float()  # as SGLang gives them
        self.positions = torch.randint(4096, (INPUTS, rows), device=device)

    def refill(self) -> list[tuple[Tensor, Tensor]]:
        """SGLang's sampler overwrites its logits."""
        self.logits.copy_(self.source)
        torch.accelerator.synchronize()
        return list(zip(self.logits, self.positions, strict=True))

    def warm_inputs(self, sampler: torch.nn.Module) -> list[tuple[Tensor, Tensor]]:
        """Or else a turn would pay for the other sampler's, which leaves the host's caches cold."""
        next(self.steps).call(sampler, self.source[0].float(), self.positions[0])
        return self.refill()

    def wall_us(self, sampler: torch.nn.Module) -> float:
        inputs = self.warm_inputs(sampler)
        began = time.perf_counter()
        for logits, positions in inputs:
            next(self.steps).call(sampler, logits, positions)
        torch.accelerator.synchronize()
        return (time.perf_counter() - began) * 1e6 / INPUTS

    def gpu_us(self, sampler: torch.nn.Module) -> float:
        inputs = self.warm_inputs(sampler)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for logits, positions in inputs:
                next(self.steps).call(sampler, logits, positions)
            torch.accelerator.synchronize()
        return sum(event.self_device_time_total for event in profile.key_averages()) / INPUTS

    def wrong_tokens(self, sampler: torch.nn.Module) -> int:
        logits, positions = self.refill()[0]
        due = tokendraw.sample(
            logits, **self.settings, seed=range(len(logits)), step=positions + 1, order="sglang",
            backend="reference",
        )  # fmt: skip
        return int((next(self.steps).call(sampler, logits, positions)[0] != due.tokens).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("logits", help="from benchmarks/model_logits.py")
    parser.add_argument("--stock", default="flashinfer", help="SGLang's sampling backend")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 64, 256])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    start("cuda", sampling_backend=args.stock)
    model_rows, samplers = torch.load(args.logits).cuda(), (Sampler(), TokendrawSampler())
    print(f"{torch.cuda.get_device_name()}; microseconds as {args.stock} / tokendraw", flush=True)
    for clock in ("wall", "GPU"):  # once the profiler has run, launches take the host longer
        for case in args.cases:
            line, gains = f"{clock}, {case}:", []
            for rows in args.rows:
                cell = Cell(case, model_rows, rows)
                if clock == "wall":
                    turns = [list(map(cell.wall_us, samplers)) for _ in range(args.rounds)]
                    stock, ours = map(statistics.median, zip(*turns, strict=True))
                else:
                    stock, ours = map(cell.gpu_us, samplers)
                assert not (cell.seeded and cell.wrong_tokens(samplers[1]))
                line += f" {rows} rows {stock:.1f} / {ours:.1f};"
                gains.append(stock / ours)
            print(line, f"geometric mean {statistics.geometric_mean(gains):.2f}", flush=True)


if __name__ == "__main__":
    with torch.no_grad():
        main()
