"""The functions that a kernel has, written out as nodes of its graph."""
