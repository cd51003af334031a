"""The minimisers: pure JAX, with no tables and no messages."""
