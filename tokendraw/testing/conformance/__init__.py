"""The contract as tests, each named after its rule. Run them with `tokendraw check NAME`."""
