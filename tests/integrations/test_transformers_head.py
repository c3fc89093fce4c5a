"""With `screen=True`, a model gives the tokens that it gives without, whatever its last ops."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from tokendraw import BackendWarning
from tokendraw.heads.head import RoutingHead
from tokendraw.integrations import screening

transformers = pytest.importorskip("transformers")

from tokendraw.integrations.transformers import disable, enable  # noqa: E402

STEPS = 6
SIZES = {
    "vocab_size": 300, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5,
    "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": None, "tie_word_embeddings": False,
}  # fmt: skip


@pytest.fixture
def screened(monkeypatch):
    """The head of each screened step. These are too small to be screened by default."""
    heads, fill = [], RoutingHead._fill_screened
    monkeypatch.setattr(screening, "create_head", partial(screening.create_head, screened_rows=4))
    monkeypatch.setattr(RoutingHead, "_fill_screened", lambda *a: heads.append(a[0]) or fill(*a))
    return heads


def build(kind="llama", dtype=torch.float32, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def generate(model, rows=2, **options):
    ids = torch.arange(3, 3 + 3 * rows).view(rows, 3)
    settings = {"do_sample": True, "top_p": 0.9, "max_new_tokens": STEPS, "seed": 1} | options
    return model.generate(ids, attention_mask=torch.ones_like(ids), **settings)


def expect_same(model, **options):
    due = generate(enable(model), **options)
    assert torch.equal(generate(enable(model, screen=True), **options), due)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("phi", {}),  # a bias
        ("granite", {"logits_scaling": 6.0}),
        ("gemma2", {"final_logit_softcapping": 3.0, "head_dim": 16}),
    ],
)
def test_a_bias_a_scale_and_a_cap_are_screened(screened, kind, options, dtype):
    model = build(kind, dtype, **options)
    if kind == "phi":
        torch.nn.init.normal_(model.lm_head.bias, std=3)
    expect_same(model)
    assert len(screened) == STEPS


def _ban_in_place(logits):
    view = logits[:, -1]
    logits[..., ::2] = -torch.inf
    return view[:, None]


@pytest.mark.parametrize(
    ("change", "steps"),
    [
        (lambda logits: logits.div_(2).tanh_().mul_(2)[..., :200], STEPS),
        (_ban_in_place, 0),
        (lambda logits: logits.clamp(max=1), 0),
        (lambda logits: logits * -1, 0),
        (lambda logits: logits[..., 1:], 0),
        (lambda logits: (logits / 2).tanh() * 5, 0),
        (lambda logits: logits * 0.1 + logits, 0),
        (lambda logits: logits.half(), 0),
        (lambda logits: logits[..., :200].reshape(-1).view(2, -1, 200), 0),
        (lambda logits: torch.tensor(logits.tolist()), 0),
        (lambda logits: torch.from_numpy(logits.numpy()), 0),
    ],
)
def test_any_other_change_to_the_logits_takes_the_plain_route(screened, change, steps):
    model = build()
    model.lm_head.register_forward_hook(lambda layer, inputs, logits: change(logits))
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            expect_same(model)
    assert len(screened) == 2 * steps


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"presence_penalty": 3.0, "repetition_penalty": 1.5, "penalty_window": 99}, STEPS),
        ({"repetition_penalty": 1.5}, 0),
        ({"logits_processor": [lambda ids, scores: torch.from_numpy(-scores.numpy())]}, 0),
        ({"rows": 1, "prompt_lookup_num_tokens": 2}, 0),
        ({"rows": 5}, 0),
        ({"typical_p": 0.5}, 0),
    ],
)
def test_a_call_that_needs_every_logit_gets_them(screened, options, steps):
    expect_same(build(), **options)
    assert len(screened) == steps


def test_logits_that_are_asked_for_are_ordinary_tensors(screened):
    model = enable(build(), screen=True)
    output = generate(model, output_logits=True, return_dict_in_generate=True)
    assert type(output.logits[0]) is torch.Tensor and not screened
    with pytest.raises(ZeroDivisionError):
        generate(model, stopping_criteria=[lambda *args, **kwargs: 1 / 0])
    with torch.no_grad():
        assert type(model(output.sequences).logits) is torch.Tensor


@pytest.mark.filterwarnings("error")
def test_one_head_serves_many_calls_and_follows_the_weights(screened):
    model = enable(build(), screen=True)
    with ThreadPoolExecutor(3) as pool:
        texts = list(pool.map(lambda n: generate(model, n, max_new_tokens=n + 4), (1, 2, 3)))
    assert texts[0][0].tolist() == texts[2][0, :8].tolist()
    generate(model, rows=9)  # too many to screen, and no reason to drop the head
    with torch.no_grad():
        model.lm_head.weight.neg_()
    assert torch.equal(generate(model), generate(enable(copy.deepcopy(model))))
    assert len(set(screened)) == 1
    model.bfloat16()
    assert torch.equal(generate(model), generate(enable(copy.deepcopy(model))))
    assert len(set(screened)) == 2


def test_a_write_that_torch_does_not_count_still_gives_the_new_weights_tokens(screened):
    model = enable(build(), screen=True)
    before = generate(model)
    model.lm_head.weight.data.neg_()
    with pytest.warns(BackendWarning, match="has changed"):
        after = generate(model)
    assert torch.equal(after, generate(enable(model))) and not torch.equal(after, before)


def test_a_weight_that_was_mapped_from_a_file_at_an_odd_offset_is_screened(screened):
    model = build()
    weight, due = model.lm_head.weight, generate(enable(model))
    file = bytearray(b"?" + weight.detach().numpy().tobytes())
    weight.data = mapped = torch.frombuffer(file, dtype=weight.dtype, offset=1).view_as(weight)
    assert torch.equal(generate(enable(model, screen=True)), due) and len(screened) == STEPS
    weight.data = mapped  # too late to be moved
    assert torch.equal(generate(model), due) and len(screened) == STEPS


def test_a_screening_model_can_be_pickled_and_disabled(screened):
    model = enable(build(), screen=True)
    assert torch.equal(generate(model), generate(pickle.loads(pickle.dumps(model))))
    assert len(screened) == 2 * STEPS
    disable(model)
    assert vars(model).keys() == vars(build()).keys() and "forward" not in vars(model.lm_head)


def test_another_kind_of_layer_is_refused():
    model = build()
    model.lm_head = torch.nn.Sequential(model.lm_head)
    with pytest.raises(ValueError, match=r"plain torch\.nn\.Linear"):
        enable(model, screen=True)
    assert "generate" not in vars(model)
