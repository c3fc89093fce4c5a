"""The scan that summarises each group of 64 tokens, and reductions that skip groups by it."""
