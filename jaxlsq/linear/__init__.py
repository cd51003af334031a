"""Linear regression: least squares in closed form, and the remedies for when it misleads."""
