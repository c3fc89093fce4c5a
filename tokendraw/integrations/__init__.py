"""tokendraw inside other libraries. Each subpackage needs its own extra."""
