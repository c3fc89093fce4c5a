"""Generate with a model that is split across processes, without gathering its logits.

    torchrun --nproc-per-node 2 examples/generate_parallel.py [MODEL] [--check]

--check also runs the whole model in one process, and compares logits and tokens at each step.
"""

import argparse
import inspect

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, AutoTokenizer

import tokendraw
from tokendraw.integrations.tensor_parallel import load_parallel
from tokendraw.vocab_parallel import VocabParallelSampler

ROUNDING = 1e-3


class Decoder:
    """Feeds a model new tokens, and returns the logits that follow them."""

    def __init__(self, model):
        self.model, self.cache = model, None
        # transformers renamed this argument during version 5.
        renamed = "cache" in inspect.signature(model.forward).parameters
        self.keyword = "cache" if renamed else "past_key_values"

    def __call__(self, ids):
        output = self.model(ids, use_cache=True, **{self.keyword: self.cache})
        self.cache = getattr(output, self.keyword)
        return output.logits[:, -1]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="The lighthouse keeper opened the door and")
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--check", action="store_true")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model, _ = load_parallel(args.model, mesh, dtype=torch.float32, gather_logits=False)
    split, tokenizer = Decoder(model), AutoTokenizer.from_pretrained(args.model)

    config = tokendraw.SamplerConfig(
        vocab_size=model.config.vocab_size, max_requests=1, features=["penalties"]
    )
    sampler = VocabParallelSampler("cpu", config, group=mesh.get_group())
    requests = tokendraw.RequestTable(config, "cpu")
    params = tokendraw.SamplingParams(temperature=0.8, top_p=0.9, repetition_penalty=1.1, seed=42)
    text = tokenizer.encode(args.prompt)
    batch, ids = requests.batch([requests.add(params, text)]), torch.tensor([text])
    if args.check:
        whole = Decoder(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32))
        single, error, differing = tokendraw.create_sampler("cpu", config), 0.0, 0

    for _ in range(args.tokens):
        logits = split(ids)
        result = sampler.sample(logits, batch).check()
        if args.check:
            gathered = logits.full_tensor()
            error = max(error, (gathered - whole(ids)).abs().max().item())
            differing += not torch.equal(single.sample(gathered, batch).tokens, result.tokens)
        requests.commit(batch, result)
        text, ids = text + result.tokens.tolist(), result.tokens[:, None]

    if dist.get_rank() == 0:
        print(tokenizer.decode(text))
        if args.check:
            print(f"against one process: logits within {error:.1e}, {differing} tokens differ")
    dist.destroy_process_group()
    if args.check and (error > ROUNDING or differing):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
