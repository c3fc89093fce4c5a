"""All that touches Triton's compiler and driver."""
