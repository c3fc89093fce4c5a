"""The ways from a row's summaries to its token."""
