"""Curves whose parameters are drawn from one normal distribution, by their marginal likelihood."""
