"""A graph of scalar operations, and its way to machine code through LLVM."""
