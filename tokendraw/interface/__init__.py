"""The records, protocol and noise that every backend shares."""
