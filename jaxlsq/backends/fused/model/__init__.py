"""A traced model as code for one point, or for the whole curve if it mixes its points."""
