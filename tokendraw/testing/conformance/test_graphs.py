"""A captured CUDA graph of a whole step goes on as the eager calls would."""

import pytest
import torch

from ... import SampleResult, VerifyResult
from ...backends.portable import PortableSampler
from ..engine import Engine
from ..judge import parts
from ..traffic import Traffic

pytestmark = pytest.mark.tokendraw_capability("graphs")

_REQUESTS = 8


class _Step:
    """A call and its commit, on tensors that are refilled in place."""

    def __init__(self, engine, call):
        self.engine, self.traffic = engine, Traffic(engine.config, seed=4)
        slots = [engine.add(**self.traffic.request()) for _ in range(_REQUESTS)]
        options = {}
        if call != "sample":
            options["drafts"], options["draft_counts"] = self.traffic.drafts(_REQUESTS)
        rows = _REQUESTS + sum(options.get("draft_counts", []))
        self.batch = engine.batch(slots, **options, **self.traffic.by_row(rows))
        self.logits = self.traffic.logits(rows).to(engine.device, engine.subject.model_dtype)
        self.options = {}
        if call == "sample":
            self.call, self.out = (
                engine.sampler.sample,
                SampleResult.empty(rows, engine.device, engine.config),
            )
        else:
            self.call, self.out = (
                engine.sampler.verify,
                VerifyResult.empty(self.batch, engine.config),
            )
        if call == "reject":
            proposal = self.traffic.logits(options["drafts"].numel()).to(self.logits)
            self.options["draft_logits"] = proposal.unflatten(0, options["drafts"].shape)

    def refill(self):
        self.logits.copy_(self.traffic.logits(len(self.logits)))
        if self.batch.drafts is not None:
            self.batch.drafts.tokens.copy_(self.traffic.drafts(_REQUESTS)[0])

    def run(self):
        self.call(self.logits, self.batch, out=self.out, **self.options)
        self.engine.table.commit(self.batch, self.out)

    def outcome(self):
        found = (
            parts(self.out) if isinstance(self.out, SampleResult) else {"tokens": self.out.tokens}
        )
        return {**found, "status": self.out.status, "steps": self.batch.steps}


@pytest.mark.parametrize(
    ("setup", "call", "needs"),
    [
        ("everything", "sample", []),
        ("everything", "verify", ["speculation"]),
        ("everything", "reject", ["rejection"]),
        ("marked", "sample", []),
        ("marked", "verify", ["speculation"]),
    ],
)
def test_a_replayed_graph_with_features_gives_each_steps_result(subject, setup, call, needs):
    if subject.device.type != "cuda" or "cuda" not in subject.target.record.device_types:
        pytest.skip("CUDA graphs are asked only of backends made for CUDA")
    eager, captured = (_Step(Engine(subject, setup, needs=needs), call) for _ in range(2))
    if isinstance(eager.engine.sampler, PortableSampler):
        pytest.skip("the portable sampler reads back from the device")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(subject.device):
        eager.run()
        captured.run()
        with torch.cuda.graph(graph):
            captured.run()
        for _ in range(20):
            eager.refill()
            captured.refill()
            eager.run()
            graph.replay()
            torch.testing.assert_close(
                captured.outcome(), eager.outcome(), rtol=0, atol=0, equal_nan=True
            )
