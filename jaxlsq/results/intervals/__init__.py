"""Intervals and regions that need the model to be fitted again, or sampled."""
