"""One rank of the tests of `parallelize`. It writes what it measured as JSON."""

import copy
import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh

from tokendraw.integrations.tensor_parallel import load_parallel, parallelize
from tokendraw.integrations.transformers import enable

VOCAB = 101  # so that the slices are uneven
IDS = torch.tensor([[3, 50, 51, 100, 0, 7], [99, 1, 2, 49, 52, 8]])
SIZES = {
    "vocab_size": VOCAB, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4, "pad_token_id": 0,
    "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip


class ShiftedEmbedding(torch.nn.Embedding):
    def forward(self, ids):
        return super().forward(ids).exp() + 1  # wrong if it is applied to partial lookups


def build(kind):
    torch.manual_seed(0)
    vision = {
        "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1,
        "num_attention_heads": 2, "image_size": 8, "patch_size": 4,
    }  # fmt: skip
    config = {
        "biased": lambda: transformers.LlamaConfig(**SIZES, attention_bias=True, mlp_bias=True),
        "tied_and_scaled": lambda: transformers.Gemma3TextConfig(**SIZES),
        "nested": lambda: transformers.Gemma3Config(
            text_config=SIZES, vision_config=vision, mm_tokens_per_image=4
        ),
        "fused": lambda: transformers.Phi3Config(**SIZES),
        "odd_heads": lambda: transformers.LlamaConfig(**SIZES | {"num_key_value_heads": 1}),
    }[kind]()
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    return model


def measure(whole, split, report):
    due, found = whole(IDS).logits, split(IDS).logits
    placements = str(getattr(found, "placements", None))
    found = found.full_tensor() if hasattr(found, "full_tensor") else found
    embedding = split.get_input_embeddings().weight
    return {
        "error": float((found - due).abs().max() / due.abs().max()),
        "placements": placements,
        "embedding_rows": embedding.to_local().shape[0],
        "embedding_stored_rows": embedding.to_local().untyped_storage().nbytes() // (16 * 4),
        "tied": embedding is split.get_output_embeddings().weight,
        "styles": report.styles,
        "kept_whole": report.kept_whole,
    }


@torch.no_grad()
def main(rank, folder):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=240)
    )
    mesh, results = init_device_mesh("cpu", (2,)), {}
    for kind in ("biased", "tied_and_scaled", "nested", "fused", "odd_heads"):
        whole, saved = build(kind), folder / kind
        whole.save_pretrained(saved, max_shard_size="10KB" if kind == "biased" else "1GB")
        dist.barrier()  # only rank 0 saves
        results[kind] = measure(whole, *load_parallel(saved, mesh))

    whole = build("biased")
    whole.model.embed_tokens.__class__ = ShiftedEmbedding
    split = copy.deepcopy(whole)
    results["in_place"] = measure(whole, split, parallelize(split, mesh, gather_logits=False))

    whole, (split, _) = build("biased"), load_parallel(folder / "biased", mesh)
    options = {"do_sample": True, "seed": [1, 2], "max_new_tokens": 6, "top_p": 0.9}
    results["tokens"] = [enable(m).generate(IDS, **options).tolist() for m in (whole, split)]
    compiled = torch.compile(split, backend="eager", fullgraph=True)
    difference = compiled(IDS, use_cache=False).logits - whole(IDS).logits
    results["compiled_error"] = float(difference.abs().max())
    results["bad_ids"] = []
    for token in (-1, VOCAB):
        try:
            split(torch.tensor([[token]]))
        except IndexError:
            results["bad_ids"].append(token)
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
