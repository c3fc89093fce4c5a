"""Time `score` and `score_hidden`, forward and back, against other ways to the same numbers.

    python benchmarks/score.py MASKS.npz [--cases top-k top-p none ...] [--rounds 5]

MASKS.npz comes from benchmarks/model_masks.py. The head and the hidden states are random. The
contestants take turns, and each one's results are compared with tokendraw's.
"""

import argparse
import statistics
import time

import numpy as np
import score_peers
import torch

import tokendraw

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
CASES = ["top-k", "top-p", "tail", "zipf", "none", "logits", "extras", "memory"]


class Problem:
    def __init__(self, args):
        torch.manual_seed(0)
        self.stored, self.rows, self.vocab = np.load(args.masks), args.tokens, args.vocab
        like = {"dtype": getattr(torch, args.dtype), "device": DEVICE}
        self.hidden = torch.randn(args.tokens, args.width, **like).requires_grad_()
        self.weight = torch.randn(args.vocab, args.width, **like).mul_(0.02).requires_grad_()

    def masks(self, case):
        """Tokens, and lists on the host that hold them."""
        if case == "zipf":  # far more distinct ids than a small model's rollout has
            law = 1 / torch.arange(1, self.vocab + 1, device=DEVICE)
            parts = [law.expand(256, -1).multinomial(50) for _ in range(-(-self.rows // 256))]
            ids = torch.cat(parts)[: self.rows]
            return ids[:, 0].contiguous(), tokendraw.MaskLists.from_padded(ids.sort().values)
        tokens = torch.from_numpy(self.stored["tokens"])
        if case == "none":
            return tokens[: self.rows].to(DEVICE), None
        if case == "top-k":
            ids = torch.from_numpy(self.stored["top_k"].cumsum()).view(-1, 50)
            tokens = tokens.where((ids == tokens[:, None]).any(1), ids[:, 0])
            lists = tokendraw.MaskLists.from_padded(ids)
        else:
            ids, offsets = self.stored["top_p"].cumsum(), self.stored["offsets"]
            lists = tokendraw.MaskLists(
                token_ids=ids, offsets=offsets, tokens_per_request=[len(tokens)]
            )
        if case == "tail":  # one top-p mask in a hundred gets 20,000 more ids
            kept = lists.tolist()
            for row in range(0, len(kept), 100):
                kept[row] = sorted({*kept[row], *torch.randperm(self.vocab)[:20_000].tolist()})
            lists = tokendraw.MaskLists.from_lists([kept])
        return tokens[: self.rows].to(DEVICE), lists[: self.rows]


def step(function, leaves, *arguments, **options):
    """A call that goes forward and back. Each token has its own weight, as in a policy loss."""
    upstream = torch.linspace(0.5, 1.5, len(leaves[0]), device=DEVICE)

    def run():
        logprobs = function(*leaves, *arguments, **options)
        return logprobs.detach(), *torch.autograd.grad(logprobs, leaves, upstream)

    return run


def now():
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def milliseconds(run, calls):
    start = now()
    for _ in range(calls):
        run()
    return (now() - start) * 1e3 / calls


def with_memory(run):
    """A call's results, and the most MB that it held beyond its inputs and those."""
    if not GPU:
        return run(), float("nan")
    torch.cuda.reset_peak_memory_stats()
    results = run()
    return results, (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 1e6


def difference(found, due):
    parts = zip(found.split(4096), due.split(4096), strict=True)
    return float(sum((a.float() - b).square().sum() for a, b in parts).sqrt() / due.norm())


def race(case, runs, rounds):
    ours, notes, calls = None, {}, {}
    for name, run in runs.items():
        results, memory = with_memory(run)
        ours = ours or results
        error = max(map(difference, results, ours))
        notes[name] = f"{memory:7.0f} MB, differs by {error:.0e}"
        del results
        calls[name] = max(1, int(40 / milliseconds(run, 1)))
    del ours
    times = [
        {name: milliseconds(run, calls[name]) for name, run in runs.items()} for _ in range(rounds)
    ]
    for name in runs:
        own = [each[name] for each in times]
        spread = f"{statistics.median(own):8.2f} ms ({min(own):.2f} to {max(own):.2f})"
        print(f"{case:7}{name:28}{spread}{notes[name]}", flush=True)


def peers(names):
    for name in names:
        try:
            yield name, getattr(score_peers, name)()
        except ImportError as error:
            print(f"{name} is left out: {error}")


def hidden_runs(problem, case):
    (tokens, lists), leaves = problem.masks(case), (problem.hidden, problem.weight)
    if lists is None:
        others = peers(["dense", "trl", "verl", "liger"] if GPU else ["dense"])
        runs = {"score_hidden": step(tokendraw.score_hidden, leaves, tokens)}
        return runs | {name: step(peer, leaves, tokens) for name, peer in others}
    runs = {"score_hidden": step(tokendraw.score_hidden, leaves, tokens, masks=lists.to(DEVICE))}
    if GPU:
        runs["the same, lists on the host"] = step(
            tokendraw.score_hidden, leaves, tokens, masks=lists
        )
    ids, others = lists.pad()[0].to(DEVICE), peers(["dense", "trl"] if GPU else ["dense"])
    return runs | {name: step(peer, leaves, tokens, ids) for name, peer in others}


def logits_runs(problem):
    tokens, _ = problem.masks("none")
    leaves = [(problem.hidden @ problem.weight.T).detach().requires_grad_()]
    compiled = torch.compile(score_peers.picked, dynamic=False)
    return {
        "score": step(tokendraw.score, leaves, tokens),
        "compiled log_softmax": step(compiled, leaves, tokens),
    }


def extras(problem, rounds):
    """What further results cost, with all of them in the loss; padding; and masks in `score`."""

    def everything(*arguments, **options):
        scores = tokendraw.score_hidden(*arguments, entropy=True, rank=True, top=20, **options)
        return scores.chosen + scores.entropy + scores.top.mean(1)

    for case in ("top-k", "none"):
        tokens, lists = problem.masks(case)
        run = step(
            everything, (problem.hidden, problem.weight), tokens, masks=lists and lists.to(DEVICE)
        )
        race(case, {"with entropy, rank, top 20": run}, rounds)
    tokens, lists = problem.masks("top-k")
    padded = tokens.where(torch.arange(len(tokens), device=DEVICE) % 128 < 96, -100)
    masks = lists[padded >= 0].to(DEVICE)
    run = step(tokendraw.score_hidden, (problem.hidden, problem.weight), padded, masks=masks)
    race("top-k", {"with a quarter as padding": run}, rounds)
    leaves = [(problem.hidden @ problem.weight.T).detach().requires_grad_()]
    run = step(tokendraw.score, leaves, tokens, masks=lists.to(DEVICE))
    race("top-k", {"score": run}, rounds)


def memory(problem):
    """At ten times the tokens."""
    leaves = problem.hidden.detach().repeat(10, 1).requires_grad_(), problem.weight
    for case in ("top-k", "top-p", "tail", "none"):
        tokens, lists = problem.masks(case)
        masks = lists and tokendraw.MaskLists.cat([lists] * 10).to(DEVICE)
        held = with_memory(step(tokendraw.score_hidden, leaves, tokens.repeat(10), masks=masks))[1]
        print(f"{case:7}{len(leaves[0])} tokens hold {held:.0f} MB", flush=True)


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("masks")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES if GPU else CASES[:2])
    parser.add_argument("--tokens", type=int, default=8192 if GPU else 512)
    parser.add_argument("--width", type=int, default=4096 if GPU else 1024)
    parser.add_argument("--vocab", type=int, default=151_936)
    parser.add_argument("--dtype", default="bfloat16" if GPU else "float32")
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args()


def measure(problem, case, rounds):
    if case == "memory":
        memory(problem)
    elif case == "extras":
        extras(problem, rounds)
    else:
        race(case, logits_runs(problem) if case == "logits" else hidden_runs(problem, case), rounds)


if __name__ == "__main__":
    args = arguments()
    print(torch.cuda.get_device_name() if GPU else f"{torch.get_num_threads()} CPU threads")
    problem = Problem(args)
    for case in args.cases:
        measure(problem, case, args.rounds)
