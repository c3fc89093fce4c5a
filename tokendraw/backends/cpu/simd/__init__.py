"""What numba lacks, added in LLVM IR: vectors, pointers and structs. Nothing else touches LLVM."""
