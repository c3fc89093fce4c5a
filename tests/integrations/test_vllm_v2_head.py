"""The screen's set-up, on a stand-in for vLLM's model. `.ci/vllm` runs it in real engines."""

import sys
from functools import partial, reduce
from types import SimpleNamespace

import pytest
import torch
from engine_sources import copy_of, edit, vllm_source

import tokendraw
from tokendraw.integrations import screening
from tokendraw.integrations.vllm.coverage import V1, V2, Source
from tokendraw.integrations.vllm.v2_head import admit_worker, prepare_head
from tokendraw.integrations.vllm.v2_seams import WEIGHT_UPDATES

CONFIG = tokendraw.SamplerConfig(vocab_size=100, max_requests=1, dtypes=[])
HIDDEN = torch.eye(32)[:1]


class UnquantizedEmbeddingMethod:
    apply = staticmethod(torch.nn.functional.linear)


class Model(torch.nn.Module):
    """It is its own head and `LogitsProcessor`."""

    def __init__(self):
        super().__init__()
        self.weight = torch.randn(128, 32, generator=torch.Generator().manual_seed(0))
        self.quant_method, self.head_dtype = UnquantizedEmbeddingMethod(), None

    def _apply_head(self, layer, hidden, bias):
        return layer.quant_method.apply(hidden, layer.weight, bias)

    def compute_logits(self, hidden):
        return self._apply_head(self, hidden, None)[..., :100].div_(9).tanh_().mul_(9)


@pytest.fixture
def worker(monkeypatch):
    envs, head = SimpleNamespace(VLLM_BATCH_INVARIANT=False), screening.KeptHead()
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(envs=envs))
    monkeypatch.setattr(screening, "create_head", partial(screening.create_head, screened_rows=1))
    step = SimpleNamespace(head=head, find_head=partial(head.find, config=CONFIG))
    sampler = SimpleNamespace(
        step=step, screened_rows=None, compute_nans=False, return_sampling_mask=False
    )
    parallel = SimpleNamespace(tensor_parallel_size=1)
    worker = SimpleNamespace(
        vllm_config=SimpleNamespace(parallel_config=parallel, lora_config=None),
        model_runner=SimpleNamespace(model=Model(), sampler=sampler),
        envs=envs,
        **dict.fromkeys(WEIGHT_UPDATES, lambda change: change()),
    )
    with torch.no_grad():
        yield worker


def start(worker, source=None, runner=V2):
    admit_worker(Source(source or vllm_source("0.35.0")), runner, worker)
    prepare_head(worker.model_runner, HIDDEN)


@pytest.mark.parametrize("update", WEIGHT_UPDATES)
def test_an_update_of_one_weight_reaches_the_copy(worker, update):
    start(worker)
    model, head = worker.model_runner.model, worker.model_runner.sampler.step.head
    table = tokendraw.RequestTable(CONFIG, "cpu")
    batch = table.batch([table.add(tokendraw.SamplingParams(temperature=0))])

    def draw():
        with screening.deferring(model):
            logits = model.compute_logits(HIDDEN)
        return head.sample(None, logits, batch, config=CONFIG).tokens.item()

    assert draw() == model.compute_logits(HIDDEN).argmax() != 3
    getattr(worker, update)(lambda: model.weight.data[3, :1].fill_(50))
    assert draw() == 3


@pytest.mark.parametrize(
    ("place", "value", "words"),
    [
        ("vllm_config.parallel_config.tensor_parallel_size", 2, "tensor parallelism"),
        ("vllm_config.lora_config", object(), "LoRA"),
        ("envs.VLLM_BATCH_INVARIANT", True, "VLLM_BATCH_INVARIANT"),
        ("model_runner.masked_token_ids", [1], "masked_token_ids"),
        ("model_runner.sampler.step", None, "every logit"),
        ("model_runner.sampler.compute_nans", True, "every logit"),
        ("model_runner.sampler.return_sampling_mask", True, "every logit"),
        ("model_runner.model.quant_method", SimpleNamespace(apply=lambda h, w, b: h @ w.T), "unq"),
        ("model_runner.model.quant_method.apply", lambda h, w, b: h @ w.view(32, -1), "product"),
    ],
)
def test_an_engine_that_cannot_screen_is_stopped(worker, place, value, words):
    *path, name = place.split(".")
    setattr(reduce(getattr, path, worker), name, value)
    with pytest.raises(ValueError, match=f"{words}.*unset TOKENDRAW_VLLM_SCREEN"):
        start(worker)


def test_another_runner_or_another_use_of_the_logits_is_refused(worker, tmp_path):
    with pytest.raises(ValueError, match="needs the V2 runner"):
        start(worker, runner=V1)
    source = copy_of(vllm_source("0.35.0"), tmp_path)
    edit(source / "v1/worker/gpu/model_runner.py", "logits.index_fill_(", "kernel(logits, ")
    with pytest.raises(ValueError, match="another use"):
        start(worker, source)
