"""Triton kernels for `score` and `score_hidden`. Triton itself launches and caches them."""
