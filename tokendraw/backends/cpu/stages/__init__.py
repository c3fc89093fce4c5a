"""The optional features. Each stage is compiled on its own, and only if the config needs it."""
