"""Arguments, constants and arithmetic that know nothing of a row."""
