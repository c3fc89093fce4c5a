"""tokendraw's route through a workload, by its public API, and the check of its tokens."""

from dataclasses import replace

import torch
from workload import DRAFTS, INPUTS, PROMPT, WATERMARK_KEY, Workload

import tokendraw


def config_for(work: Workload) -> tokendraw.SamplerConfig:
    features = set().union(*(params.features() for params in work.params))
    if work.speculative:
        features.add("speculation" if work.draft_logits is None else "rejection")
    return tokendraw.SamplerConfig(
        vocab_size=work.vocab,
        max_requests=len(work.params),
        dtypes=[torch.bfloat16],
        features=features,
        max_history=work.history_length + 2048,  # room to commit
        max_logprobs=5,
        max_logprob_token_ids=0,
        max_drafts=DRAFTS,
        watermark=tokendraw.Watermark(key=WATERMARK_KEY) if work.watermark else None,
    )


class Ours:
    def __init__(self, work: Workload) -> None:
        self.work, self.config = work, config_for(work)
        self.sampler = tokendraw.create_sampler("cuda", self.config, backend="cuda")
        self.table = tokendraw.RequestTable(self.config, "cuda")
        self.slots = [
            self.table.add(params, ids[:PROMPT], ids[PROMPT:])
            for params, ids in zip(work.params, work.history, strict=True)
        ]
        drafts = work.drafts if work.speculative else [None] * INPUTS
        # Other seeds for each input, as the time depends on the noise.
        seeds = torch.randint(2**62, (INPUTS, len(self.slots)), device="cuda")
        self.batches = [
            replace(self.table.batch(self.slots, drafts=tokens), seed=seed)
            for tokens, seed in zip(drafts, seeds, strict=True)
        ]
        self.out = self.run(self.sampler, 0, None)

    def run(self, sampler: tokendraw.Verifier, index: int, out: object) -> object:
        logits, batch = self.work.logits[index], self.batches[index]
        if self.work.speculative:
            return sampler.verify(logits, batch, draft_logits=self.work.draft_logits, out=out)
        return sampler.sample(logits, batch, out=out)

    def __call__(self, index: int) -> object:
        return self.run(self.sampler, index, self.out)

    def mismatches(self) -> int:
        """How many of the first input's tokens are not the reference's."""
        reference = tokendraw.create_sampler("cuda", self.config, backend="reference")
        return int((self(0).check().tokens != self.run(reference, 0, None).tokens).sum())
