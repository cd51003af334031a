"""The sparse Jacobian of a traced program, found by reading it."""
