"""Finding backends, and choosing one for a device."""
