"""Save real heads, and the hidden states that they meet while their models sample text.

python benchmarks/head_states.py OUT.pt [MODEL ...]
"""

import argparse

import torch
from model_logits import PROMPTS
from transformers import AutoModelForCausalLM, AutoTokenizer

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-410m", "openai-community/gpt2"]
SAMPLES, STEPS = 2, 64  # for each prompt


def head_and_states(name: str) -> tuple[torch.Tensor, torch.Tensor]:
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    head, states, prompts = model.get_output_embeddings(), [], PROMPTS
    head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][:, -1].clone()))
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    model.generate(
        **tokenizer(prompts, padding=True, return_tensors="pt"),
        do_sample=True,
        temperature=0.8,
        top_k=0,
        top_p=0.95,
        min_new_tokens=STEPS,
        max_new_tokens=STEPS,
        num_return_sequences=SAMPLES,
    )
    states = torch.cat(states)
    return head.weight.detach(), states[torch.randperm(len(states))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out")
    parser.add_argument("models", nargs="*", default=MODELS)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.save({name: head_and_states(name) for name in args.models}, args.out)
