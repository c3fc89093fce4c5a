"""The Triton code: `draw` is the kernel, and the other modules are its stages."""
