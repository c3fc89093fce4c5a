"""One row's settings, history, edited logits and noise."""
