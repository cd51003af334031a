"""The result of a nonlinear fit."""
