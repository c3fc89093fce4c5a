"""Turning requests into batches: the table for engines, and the one-call `sample`."""
