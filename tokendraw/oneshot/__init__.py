"""`tokendraw.sample`, which sets up a sampler and its batch, and keeps them for the next call."""
