"""The linear algebra of a sparse Jacobian. All but `algebra.py` runs on the host."""
