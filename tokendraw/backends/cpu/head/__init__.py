"""The screen of a head. Its kernels have a cache key of their own."""
