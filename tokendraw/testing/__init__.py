"""The pytest plugin and the conformance suite. Importing this package loads no torch."""
