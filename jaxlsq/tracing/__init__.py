"""A Python function becomes a program: NumPy's operators, special functions, guarded derivatives."""
