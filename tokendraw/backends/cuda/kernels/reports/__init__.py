"""Logprobs and sampling masks."""
