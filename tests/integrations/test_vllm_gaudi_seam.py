"""Runs vllm-gaudi's own code for admitting, ordering and sampling requests, under the plugin.

Its modules cannot be imported without Intel's software, so the methods are taken from the source
in GAUDI_SOURCE, and run on the CPU with the installed vLLM's scheduler records and sampler.
"""

import ast
import importlib
import shutil
import sys
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from engine_sources import gaudi_source

import tokendraw
from tokendraw.backends.gaudi.emulation import Emulation
from tokendraw.integrations.seams import installed_source
from tokendraw.integrations.vllm.gaudi_runner import _Bias, patch

METHODS = """
    _update_states _ensure_decodes_first _is_prompt is_decoder_only _get_prompts_and_decodes
    _generate_req_id_output_token_ids_lst _prepare_sampling _run_sampling _compile
"""
STOCK, VENDORED = "vllm.v1.sample", "vllm_gaudi.v1._vendored.sample"
VOCAB, PROMPT = 512, 10
LOGITS = dict(zip("abc", torch.randn(3, VOCAB, generator=torch.manual_seed(0)), strict=True))


def definitions(file, package=STOCK):
    return ast.parse((gaudi_source() / file).read_text().replace(STOCK, package)).body


def execute(nodes, module):
    future = ast.parse("from __future__ import annotations").body
    exec(compile(ast.Module([*future, *nodes], []), module.__name__, "exec"), vars(module))


@pytest.fixture(scope="module", params=[STOCK, VENDORED])
def package(request, tmp_path_factory):
    """Where the sampler comes from. vllm-gaudi's copy is vLLM's, with other imports."""
    pytest.importorskip(f"{STOCK}.sampler")
    source = installed_source("vllm") / "v1/sample"
    if request.param == STOCK:
        yield STOCK
        return
    site = tmp_path_factory.mktemp("site")
    for file in shutil.copytree(source, site / VENDORED.replace(".", "/")).rglob("*.py"):
        file.write_text(file.read_text().replace(STOCK, VENDORED))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(site)
        yield VENDORED
    for name in [name for name in sys.modules if name.startswith("vllm_gaudi")]:
        del sys.modules[name]


@pytest.fixture
def runner(package, monkeypatch):
    monkeypatch.setenv("TOKENDRAW_BACKEND", "gaudi-emulated")
    module = ModuleType("hpu_model_runner")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    nodes = definitions("v1/worker/hpu_model_runner.py", package)
    wanted = (f"{package}.sampler", f"{package}.logits_processor")
    execute([n for n in nodes if getattr(n, "module", "") in wanted], module)
    copies = [n for n in definitions("utils.py") if getattr(n, "name", "").startswith("async_h2d")]
    unwanted = ("vllm_gaudi.utils", "vllm.v1.worker.block_table")
    batch = definitions("v1/worker/hpu_input_batch.py", package)
    execute([n for n in copies + batch if getattr(n, "module", "") not in unwanted], module)
    (runner_class,) = [n for n in nodes if getattr(n, "name", "") == "HPUModelRunner"]
    runner_class.bases = []
    runner_class.body = [n for n in runner_class.body if getattr(n, "name", "") in METHODS.split()]
    execute([runner_class], module)
    module.async_h2d_update.__defaults__ = ("cpu",)
    vars(module).update(
        get_pp_group=lambda: SimpleNamespace(is_last_rank=True), htorch=MagicMock(),
        MultiGroupBlockTable=MagicMock(), PromptDecodeInfo=lambda *lists: lists,
    )  # fmt: skip
    patch(module)

    cpu, limits = torch.device("cpu"), SimpleNamespace(max_num_seqs=4)
    config = SimpleNamespace(speculative_config=None, scheduler_config=limits)
    runner = object.__new__(module.HPUModelRunner)
    vars(runner).update(
        device=cpu, requests={}, encoder_cache={}, sampler=module.Sampler(), vllm_config=config,
        uses_mrope=False, use_async_scheduling=True, _gdn_req_to_base_slot={},
        _compact_gdn_group_ids=(), profiler=SimpleNamespace(enabled=False),
        input_batch=module.InputBatch(
            max_num_reqs=4, max_model_len=64, max_num_batched_tokens=64, device=cpu,
            pin_memory=False, vocab_size=VOCAB, block_sizes=[16], kernel_block_sizes=[16],
            logitsprocs=module.build_logitsprocs(config, cpu, False, False),
        ),
    )  # fmt: skip
    return runner


def sampling_params(bad_words=None, **settings):
    params = importlib.import_module("vllm").SamplingParams(**settings)
    params._bad_words_token_ids = bad_words
    return params


def step(runner, settings, *, structured=False, **chunks):
    """One pass, with each request's count of computed and of scheduled tokens. Gives its token."""
    from vllm.v1.core.sched.output import CachedRequestData, NewRequestData, SchedulerOutput

    output, old = SchedulerOutput.make_empty(), [name for name in chunks if chunks[name][0]]
    output.num_scheduled_tokens = {name: count for name, (_, count) in chunks.items()}
    output.total_num_scheduled_tokens = sum(output.num_scheduled_tokens.values())
    output.scheduled_new_reqs = [
        NewRequestData(
            req_id=name, prompt_token_ids=[3] * PROMPT, mm_features=[], pooling_params=None,
            sampling_params=sampling_params(**settings[name]), block_ids=([0],),
            num_computed_tokens=0, lora_request=None,
        )
        for name in chunks if name not in old
    ]  # fmt: skip
    output.scheduled_cached_reqs = CachedRequestData(
        req_ids=old, resumed_req_ids=set(), new_token_ids=[], all_token_ids={},
        new_block_ids=[None] * len(old), num_computed_tokens=[chunks[name][0] for name in old],
        num_output_tokens=[0] * len(old),
    )  # fmt: skip
    changed = runner._update_states(output)
    runner._ensure_decodes_first(output)
    prompts, decodes, _ = runner._get_prompts_and_decodes(output)

    # As in `sample_tokens`: the rows of each call, and the ids that the runner gives for them.
    runner.use_structured_output = structured
    apart = [([name], [name]) for name in prompts] + [(decodes + decodes[:1] * 2, decodes)]
    tokens = {}
    for rows, ids in [(decodes + prompts, prompts + decodes)] if structured else apart:
        if rows:
            logits = torch.stack([LOGITS[name] for name in rows])
            sampled, _ = runner._run_sampling(changed, logits, ids, len(rows))
            for name, token in zip(rows, sampled.sampled_token_ids.flatten().tolist(), strict=True):
                assert tokens.setdefault(name, token) == token  # a padding row repeats the first
    return tokens


def due(settings, position):
    def token(name):
        options = {"step": position, "backend": "reference"} | settings[name]
        return int(tokendraw.sample(LOGITS[name][None], **options).tokens)

    return {name: token(name) for name in settings}


SETTINGS = {
    "a": {"seed": -5, "temperature": 1.5, "top_k": 200, "top_p": 0.9},
    "b": {"seed": 6, "temperature": 2.0, "min_p": 0.6},
    "c": {"seed": 7, "temperature": 0.5, "logit_bias": {30: 4.0, 31: 4.5, 32: 4.0}},
}


@pytest.mark.parametrize("chunks", [[10], [4, 4, 2]])
def test_each_row_has_its_own_settings_and_a_discarded_sample_costs_no_step(runner, chunks):
    passes = [*chunks, 1, 1, 1]
    found = [
        step(runner, SETTINGS, **dict.fromkeys("abc", (sum(passes[:i]), count)))
        for i, count in enumerate(passes)
    ]
    assert found[-4:] == [due(SETTINGS, position) for position in range(10, 14)]


@pytest.mark.parametrize("structured", [False, True])
def test_settings_follow_a_decode_that_moves_ahead_of_a_prefill(runner, structured):
    settings = SETTINGS | {"a": SETTINGS["a"] | {"allowed_token_ids": list(range(100, 140))}}
    step(runner, settings, a=(0, 4), b=(0, 10), c=(0, 10))
    found = step(runner, settings, structured=structured, a=(4, 6), b=(10, 1), c=(10, 1))
    assert runner.input_batch.req_ids[-1] == "a"
    assert found == due(settings, 11) | {"a": due(settings, 10)["a"]}


def test_min_tokens_and_bad_words_hold_for_their_own_request(runner):
    (a1, a2), (b1, b2), (c1, _) = (LOGITS[name].topk(2).indices.tolist() for name in "abc")
    settings = {
        "c": {"temperature": 0, "min_tokens": 3, "stop_token_ids": [c1], "allowed_token_ids": [c1]},
        "a": {"temperature": 0, "min_tokens": 2, "stop_token_ids": [a1]},
        "b": {"temperature": 0, "bad_words": [[b1]]},
    }
    passes = [(0, 10), (10, 1), (11, 1)]
    found = [step(runner, settings, **dict.fromkeys(settings, chunk)) for chunk in passes]
    assert found == [{"a": a, "b": b2, "c": c1} for a in (a2, a2, a1)]


def test_the_sampler_runs_where_the_runner_compiles_whole_graphs(runner):
    torch.compiler.reset()  # or graphs from before would be used again, whole or not
    options = {"backend": "eager", "fullgraph": True, "dynamic": False}
    runner.compile_config = SimpleNamespace(get_compile_args=lambda: options)
    runner.sampler = runner._compile(runner.sampler)
    for position, chunk in ((10, (0, 10)), (11, (10, 1))):
        assert step(runner, SETTINGS, **dict.fromkeys("abc", chunk)) == due(SETTINGS, position)


def test_biases_keep_to_the_cards_operations_and_skip_rows_that_are_not_there():
    inf = torch.inf
    bias = _Bias({(0, 1): 2.0, (0, 2): -inf, (1, 0): -inf, (1, 3): 1.0, (2, 0): 1.0})
    logits = torch.tensor([[1.0, 1.0, inf], [5.0, -inf, -inf]])
    with Emulation("lazy"):
        edited = bias.apply(logits)
    assert edited.tolist() == [[1.0, 3.0, -inf], [5.0, -inf, -inf]]
