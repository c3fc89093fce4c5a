import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import tokendraw

transformers = pytest.importorskip("transformers")

from tokendraw.integrations.tensor_parallel import (  # noqa: E402
    load_slices,
    meta_parameters,
    parallelize,
)
from tokendraw.integrations.tensor_parallel.heads import head_counts  # noqa: E402
from tokendraw.integrations.tensor_parallel.plan import resolve_plan  # noqa: E402

SIZES = {
    "vocab_size": 32, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2,
}  # fmt: skip
IDS = torch.tensor([[1, 2, 3]])


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    store = dist.FileStore(str(tmp_path_factory.mktemp("group") / "store"), 1)
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def llama(**changes):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | changes)).eval()


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"model.layers.*.mlp.up_proj": "diagonal"}, "unknown style 'diagonal'"),
        ({"model.layers.*.mlp.upp": "colwise"}, "matches no module"),
        ({"model.norm": "colwise"}, "it is a LlamaRMSNorm"),
        ({"lm_head": "replicate"}, "model.embed_tokens and lm_head share a parameter"),
    ],
)
def test_a_bad_plan_is_refused_and_changes_nothing(mesh, plan, message):
    model = llama(tie_word_embeddings=True)
    with pytest.raises(ValueError, match=message):
        parallelize(model, mesh, plan=plan)
    assert not any(isinstance(parameter, DTensor) for parameter in model.parameters())


def test_an_unknown_style_in_the_models_own_plan_is_an_error(mesh):
    model = llama()
    model.tp_plan["model.layers.*.mlp.up_proj"] = "packed_colwise"
    with pytest.raises(ValueError, match="unknown style 'packed_colwise'"):
        parallelize(model, mesh)
    report = parallelize(model, mesh, plan={"model.layers.*.mlp.up_proj": "colwise"})
    assert report.styles["model.layers.0.mlp.up_proj"] == "colwise"


def test_a_model_is_split_only_once(mesh):
    parallelize(model := llama(), mesh)
    with pytest.raises(ValueError, match="already split"):
        parallelize(model, mesh)


def test_each_layer_is_judged_by_its_own_config():
    model = llama()
    model.config.per_layer_config = {0: {"intermediate_size": 7}, 1: {"num_key_value_heads": 1}}
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = type(layer)(model.config.per_layer_config[index], index)
    assert resolve_plan(model, 2, {})[1] == {
        "model.layers.0.mlp": "2 ranks cannot share its 7 features evenly",
        "model.layers.1.self_attn": "2 ranks cannot share its 1 heads evenly",
    }
    attentions = [layer.self_attn for layer in model.model.layers]
    for attention in attentions:
        del attention.head_dim
        attention.config = model.config
    assert [head_counts(attention, 16) for attention in attentions] == [[4, 2], [4, 1]]


def test_parameters_start_on_meta_and_buffers_stay_real():
    with meta_parameters():
        model = llama(tie_word_embeddings=True)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.model.rotary_emb.inv_freq, llama().model.rotary_emb.inv_freq)
    assert not nn.Linear(1, 1).weight.is_meta


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"num_hidden_layers": 3}, "no weights for model.layers.2"), ({"vocab_size": 9}, "has shape")],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, changes, message):
    llama().save_pretrained(tmp_path)
    with meta_parameters():
        model = llama(**changes)
    with pytest.raises(ValueError, match=message):
        load_slices(model, tmp_path)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_dynamic_rope_is_reported_and_really_does_not_compile(mesh):
    assert parallelize(llama(), mesh).compilable
    model = llama(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    report = parallelize(model, mesh)
    assert not report.compilable
    assert "model.rotary_emb has dynamic RoPE scaling" in report.compile_obstacles[0]
    rotary = torch.compile(model.model.rotary_emb, backend="eager", fullgraph=True)
    with pytest.raises(Exception, match=r"(?i)data.dependent"):
        rotary(torch.zeros(1, 3, 4), IDS)


def test_dynamic_rope_is_found_in_one_type_of_layer(mesh):
    rope = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
    }
    config = transformers.Gemma3TextConfig(**SIZES, layer_types=list(rope), rope_parameters=rope)
    assert not parallelize(transformers.Gemma3ForCausalLM(config), mesh).compilable


class AcmeNorm(nn.LayerNorm):
    pass


class AcmeConv(nn.Conv2d):
    pass


@pytest.fixture
def offer():
    factories = {}

    class Plugin:
        @tokendraw.hookimpl
        def tokendraw_backends(self):
            return []

        @tokendraw.hookimpl
        def tokendraw_modules(self, device_type):
            return factories if device_type == "cpu" else None

    tokendraw.register(plugin := Plugin())
    yield factories.update
    tokendraw.unregister(plugin)


def test_a_plugin_replaces_standard_modules_and_no_others(mesh, offer):
    class Renamed(nn.LayerNorm):
        def __init__(self):
            super().__init__(4)

    class ChannelsFirst(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.mT).mT

    model = llama()
    extras = [nn.LayerNorm(4), Renamed(), nn.Conv2d(1, 2, 3), ChannelsFirst(4), nn.LayerNorm(4)]
    extras[4].register_forward_hook(lambda module, args, output: -output)
    model.model.extras = nn.ModuleList([*extras, nn.Conv2d(2, 2, 3, groups=2)])
    offer({
        nn.LayerNorm: lambda old: AcmeNorm(old.normalized_shape, old.eps),
        nn.Conv2d: lambda old: AcmeConv(1, 2, 3) if old.groups == 1 else None,
    })  # fmt: skip
    assert parallelize(model, mesh).swapped == tuple(f"model.extras.{i}" for i in range(3))
    kinds = [AcmeNorm, AcmeNorm, AcmeConv, ChannelsFirst, nn.LayerNorm, nn.Conv2d]
    assert list(map(type, model.model.extras)) == kinds
    assert model.model.extras[2].weight is extras[2].weight


@pytest.mark.parametrize(
    ("factories", "message"),
    [
        ({nn.LayerNorm: lambda old: AcmeNorm(5)}, "so that checkpoints still load"),
        ({nn.Linear: lambda old: old}, "only Conv1d"),
    ],
)
def test_a_replacement_that_does_not_fit_is_refused(mesh, offer, factories, message):
    model = llama()
    model.model.extra = nn.LayerNorm(4)
    offer(factories)
    with pytest.raises(ValueError, match=message):
        parallelize(model, mesh)
