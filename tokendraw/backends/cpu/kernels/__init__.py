"""The code that numba compiles. It works on raw addresses and allocates nothing."""
