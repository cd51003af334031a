"""Model, parameters and data, checked once, become one flat residual problem."""
