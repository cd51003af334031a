"""The result of a fit with random parameters: its estimates, intervals and new curves."""
