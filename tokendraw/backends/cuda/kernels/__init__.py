"""The Triton code. `draw`, `prepare`, `drafts`, `commit` and `masks` hold the kernels."""
