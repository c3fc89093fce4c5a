"""What the GPU benchmarks sample from: logits, settings and histories."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from tokendraw import SamplingParams

INPUTS = 16
PROMPT = OUTPUT = 512
BIASED = 20
LIKELY = 128
DRAFTS = 4
WATERMARK_KEY = 0x1234567890ABCDEF

SETTINGS = {
    "greedy": SamplingParams(temperature=0),
    "temperature": SamplingParams(temperature=0.7),
    "top-p": SamplingParams(temperature=0.7, top_p=0.9),
    "top-k+top-p": SamplingParams(temperature=0.7, top_k=50, top_p=0.9),
    "min-p": SamplingParams(temperature=0.7, min_p=0.05),
}
TOP_K = SamplingParams(temperature=0.7, top_k=50)
WORST = SamplingParams(temperature=0.7, top_k=50_000, top_p=0.9999)


def text_like_ids(shape: tuple[int, ...], vocab: int) -> Tensor:
    """Ids by Zipf's law, as a BPE vocabulary is roughly in order of frequency."""
    return (vocab ** torch.rand(shape, dtype=torch.float64)).long() - 1


def with_edits(params: SamplingParams, vocab: int) -> SamplingParams:
    """Adds all three penalties, a bias and five logprobs."""
    bias = dict.fromkeys(text_like_ids((BIASED,), vocab).tolist(), -1.0)
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.3}
    return replace(params, logit_bias=bias, logprobs=5, **penalties)


def make_logits(kind: str, model_rows: Tensor, rows: int) -> list[Tensor]:
    if kind == "flat":
        shape = rows, model_rows.shape[1]
        return [torch.randn(shape, device="cuda", dtype=torch.bfloat16) * 2 for _ in range(INPUTS)]
    picks = torch.randint(len(model_rows), (INPUTS, rows), device="cuda")
    return [model_rows[pick] for pick in picks]


def with_likely_edits(logits: Tensor, params: SamplingParams) -> "Workload":
    """A harder case than `with_edits`: the penalties hit likely tokens, and half the bias lifts."""
    vocab, likely = logits.shape[1], logits.topk(LIKELY).indices.cpu()
    edited = []
    for _ in logits:
        own = with_edits(params, vocab)
        bias = {token: 4.0 if n % 2 else -4.0 for n, token in enumerate(own.logit_bias)}
        edited.append(replace(own, logit_bias=bias))
    work = Workload([logits.clone() for _ in range(INPUTS)], edited)
    work.history[:, -LIKELY // 2 :] = likely.gather(1, torch.randint(LIKELY, likely.shape))[:, ::2]
    return work


@dataclass
class Workload:
    """One cell's inputs, which every contender gets alike."""

    logits: list[Tensor]
    params: list[SamplingParams]  # by request
    watermark: bool = False
    speculative: bool = False  # the logits then have DRAFTS + 1 rows for each request
    draft_logits: Tensor | None = None
    history_length: int = PROMPT + OUTPUT

    @property
    def vocab(self) -> int:
        return self.logits[0].shape[1]

    @cached_property
    def history(self) -> Tensor:
        return text_like_ids((len(self.params), self.history_length), self.vocab)

    @cached_property
    def drafts(self) -> list[Tensor]:
        """By input, [requests, DRAFTS]: the target's own likeliest tokens, so most are accepted."""
        return [x.argmax(1).view(-1, DRAFTS + 1)[:, :DRAFTS].contiguous() for x in self.logits]

    def column(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor | None:
        """A setting by request, or None if it is off in all."""
        values = [getattr(params, name) for params in self.params]
        if all(value == getattr(SamplingParams(), name) for value in values):
            return None
        return torch.tensor(
            [self.vocab if v is None else v for v in values], dtype=dtype, device="cuda"
        )
