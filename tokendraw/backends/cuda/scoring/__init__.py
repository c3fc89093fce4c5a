"""Triton kernels for `score` and `score_hidden`. Triton itself compiles and caches them."""
