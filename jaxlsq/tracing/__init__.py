"""A function becomes a program: NumPy's operators, special functions, guarded derivatives."""
