"""Kernels for a processor's cores and vector lanes."""
