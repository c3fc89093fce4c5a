"""Finds the mark that a `Watermark` leaves in sampled tokens."""
