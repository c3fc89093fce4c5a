"""The screen of a head: see docs/head.md."""
