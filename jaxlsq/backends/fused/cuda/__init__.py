"""Kernels for an NVIDIA GPU."""
