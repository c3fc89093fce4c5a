"""A toy RL loop: sample under top-p, record each support, and train on logprobs within it.

The policy is a table of logits by previous token, and is rewarded for counting upwards.
"""

import torch

import tokendraw

VOCAB, REQUESTS, LENGTH, TEMPERATURE = 12, 64, 4, 0.8

policy = torch.nn.Embedding(VOCAB, VOCAB)
torch.nn.init.zeros_(policy.weight)
optimizer = torch.optim.Adam(policy.parameters(), lr=0.2)
config = tokendraw.SamplerConfig(
    vocab_size=VOCAB,
    max_requests=REQUESTS,
    features=["logprobs", "masks"],
    logprobs_mode="processed",
)
sampler = tokendraw.create_sampler("cpu", config)


@torch.no_grad()
def rollout() -> tuple[torch.Tensor, torch.Tensor, tokendraw.MaskLists]:
    """Sequences that open with token 0, and the logprob and support of each later token."""
    table = tokendraw.RequestTable(config, "cpu")
    params = tokendraw.SamplingParams(temperature=TEMPERATURE, top_p=0.95, logprobs=0)
    batch = table.batch([table.add(params, [0]) for _ in range(REQUESTS)])
    tokens, logprobs, copies = [torch.zeros(REQUESTS, dtype=torch.int64)], [], []
    for _ in range(LENGTH):
        result = sampler.sample(policy(tokens[-1]), batch)
        table.commit(batch, result)
        tokens.append(result.tokens)
        logprobs.append(result.logprobs.chosen)
        copies.append(tokendraw.HostMasks(result.masks))
    masks = tokendraw.MaskLists.join([copy.lists() for copy in copies])
    return torch.stack(tokens, 1), torch.stack(logprobs, 1), masks


torch.manual_seed(0)
for update in range(16):
    tokens, recorded, masks = rollout()
    before, drawn = tokens[:, :-1], tokens[:, 1:]
    logprobs = tokendraw.score(policy(before), drawn, temperature=TEMPERATURE, masks=masks)
    reward = (drawn == (before + 1) % VOCAB).float()
    loss = -((logprobs - recorded).exp() * (reward - reward.mean())).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if update % 5 == 0:
        gap = (logprobs.detach() - recorded).abs().max()
        print(f"update {update}: reward {reward.mean():.2f}, largest logprob gap {gap:.0e}")
