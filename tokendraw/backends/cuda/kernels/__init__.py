"""The Triton code: entry points, over folders that import only downwards."""
