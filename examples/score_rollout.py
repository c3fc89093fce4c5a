"""GRPO on a small model, which is rewarded for short answers.

    python examples/score_rollout.py [--model NAME] [--steps 5]

The rollout samples under top-p, and records each token's support. The trainer scores the tokens
within those supports, from hidden states, in shuffled micro-batches.
"""

import argparse
from dataclasses import dataclass

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import tokendraw

QUESTIONS = ["What is the capital of France?", "What colour is the sky?"]
GROUP, MICRO_BATCH, MOST_TOKENS = 8, 4, 16
TEMPERATURE, TOP_P, CLIP = 0.9, 0.95, 0.2


@dataclass
class Answer:
    ids: torch.Tensor  # the prompt, and then what was drawn
    labels: torch.Tensor  # the same, with -100 for the prompt and for what follows the end
    logprobs: torch.Tensor  # the rollout's, with 0 for those
    length: int
    advantage: float


@torch.no_grad()
def roll_out(model, prompt: list[int], end: int) -> tuple[list[Answer], tokendraw.MaskLists]:
    """A group of answers to one prompt, and their masks."""
    config = tokendraw.SamplerConfig(
        vocab_size=model.config.vocab_size,
        max_requests=GROUP,
        features=["logprobs", "masks"],
        logprobs_mode="processed",
    )
    sampler = tokendraw.create_sampler(model.device, config)
    table = tokendraw.RequestTable(config, model.device)
    params = tokendraw.SamplingParams(temperature=TEMPERATURE, top_p=TOP_P, logprobs=0)
    slots = [table.add(params, prompt) for _ in range(GROUP)]
    ids = [torch.tensor([prompt] * GROUP, device=model.device)]
    logprobs, copies, cache = [torch.zeros(ids[0].shape, device=model.device)], [], None
    while len(copies) < MOST_TOKENS and max(slots) >= 0:
        out, batch = model(ids[-1], past_key_values=cache), table.batch(slots)
        result, cache = sampler.sample(out.logits[:, -1], batch), out.past_key_values
        table.commit(batch, result)
        ids.append(result.tokens[:, None])
        logprobs.append(result.logprobs.finite_chosen()[:, None])  # a finished row has NaN
        copies.append(tokendraw.HostMasks(result.masks))
        drawn = zip(slots, result.tokens.tolist(), strict=True)
        slots = [-1 if token == end else slot for slot, token in drawn]  # -1 is a padding row

    masks = tokendraw.MaskLists.join([copy.lists() for copy in copies])
    ids, lengths = torch.cat(ids, 1), torch.tensor(masks.tokens_per_request, device=model.device)
    place = torch.arange(ids.shape[1], device=model.device) - len(prompt)
    labels = ids.where((place >= 0) & (place < lengths[:, None]), -100)
    rewards = -lengths.float()
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    columns = ids, labels, torch.cat(logprobs, 1), lengths.tolist(), advantages.tolist()
    return [Answer(*row) for row in zip(*columns, strict=True)], masks


def train(
    model, optimizer, answers: list[Answer], masks: tokendraw.MaskLists
) -> tuple[float, float]:
    """One update. Returns the mean entropy, and the widest gap to the rollout's logprobs."""
    total, entropy, gap = len(masks), 0.0, 0.0
    for chosen in torch.randperm(len(answers)).split(MICRO_BATCH):
        part = [answers[index] for index in chosen]
        ids = pad_sequence([answer.ids for answer in part], True)
        labels = pad_sequence([answer.labels for answer in part], True, -100)[:, 1:]
        recorded = pad_sequence([answer.logprobs for answer in part], True)[:, 1:]
        advantages = recorded.new_tensor([answer.advantage for answer in part])[:, None]

        scores = tokendraw.score_hidden(
            model.base_model(ids[:, :-1], use_cache=False).last_hidden_state,
            model.lm_head.weight,
            labels,
            temperature=TEMPERATURE,
            masks=masks.requests(chosen).to(model.device),
            entropy=True,
        )
        ratios = (scores.chosen - recorded).exp()
        gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
        (-(gains * (labels >= 0)).sum() / total).backward()
        entropy += scores.entropy.sum().item() / total
        gap = max(gap, (scores.chosen - recorded).abs().max().item())
    optimizer.step()
    optimizer.zero_grad()
    return entropy, gap


def grpo(model, prompts: list[list[int]], end: int, steps: int, learning_rate: float):
    """Yields each step's mean length, mean entropy and widest gap."""
    optimizer = torch.optim.Adam(model.eval().parameters(), learning_rate)  # with no dropout
    for _ in range(steps):
        groups, masks = zip(*(roll_out(model, prompt, end) for prompt in prompts), strict=True)
        answers = [answer for group in groups for answer in group]
        length = sum(answer.length for answer in answers) / len(answers)
        yield length, *train(model, optimizer, answers, tokendraw.MaskLists.cat(masks))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    for length, entropy, gap in grpo(model, prompts, tokenizer.eos_token_id, args.steps, 2e-5):
        print(f"{length:.1f} tokens, entropy {entropy:.2f}, widest logprob gap {gap:.0e}")
