"""Save the masks of a real model's rollout, for benchmarks/score.py.

    python benchmarks/model_masks.py OUT.npz [--requests 64] [--steps 128]

The model samples answers at temperature 1 and top-p 0.95. Each token's top-p mask is saved, and
so are its 50 likeliest ids. Ids are stored as differences, which compress well.
"""

import argparse

import numpy as np
import torch
from model_logits import MODEL, PROMPTS
from transformers import AutoModelForCausalLM, AutoTokenizer

import tokendraw


@torch.no_grad()
def roll_out(requests: int, steps: int) -> dict[str, np.ndarray]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    seen = inputs["attention_mask"]
    out = model(**inputs, position_ids=(seen.cumsum(1) - 1).clamp(min=0), logits_to_keep=1)
    copies, cache = requests // len(PROMPTS), out.past_key_values
    cache.batch_repeat_interleave(copies)
    seen, logits = (part.repeat_interleave(copies, 0) for part in (seen, out.logits[:, -1]))
    tokens, top_k, top_p = [], [], []
    for step in range(steps):
        drawn = tokendraw.sample(logits, top_p=0.95, seed=range(len(seen)), step=step, mask_width=0)
        tokens.append(drawn.tokens)
        top_k.append(logits.topk(50).indices.sort().values)
        top_p.append(tokendraw.HostMasks(drawn.masks).lists())
        positions, seen = seen.sum(1, keepdim=True), torch.nn.functional.pad(seen, (0, 1), value=1)
        out = model(drawn.tokens[:, None], seen, position_ids=positions, past_key_values=cache)
        logits = out.logits[:, -1]
    lists = tokendraw.MaskLists.join(top_p)
    return {
        "tokens": torch.stack(tokens, 1).flatten().numpy(),
        "top_k": np.diff(torch.stack(top_k, 1).flatten().int().numpy(), prepend=np.int32(0)),
        "top_p": np.diff(lists.token_ids, prepend=np.int32(0)),
        "offsets": lists.offsets,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out")
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--steps", type=int, default=128)
    args = parser.parse_args()
    np.savez_compressed(args.out, **roll_out(args.requests, args.steps))
