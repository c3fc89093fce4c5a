"""The operations of vocabulary-parallel sampling, on one slice of each row."""
