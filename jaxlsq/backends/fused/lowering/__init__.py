"""JAX's primitives as nodes of a graph."""
