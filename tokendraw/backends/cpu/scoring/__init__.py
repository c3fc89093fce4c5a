"""numba kernels for `score` and `score_hidden`, cached apart from the sampler's."""
