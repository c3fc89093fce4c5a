"""`tokendraw.sample`, which sets up a sampler and its batch for one call."""
