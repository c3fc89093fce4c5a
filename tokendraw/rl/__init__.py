"""For RL trainers: the supports that a rollout drew from, and logprobs under them."""
