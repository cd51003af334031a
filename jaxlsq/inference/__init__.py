"""Covariance, intervals and diagnostics, shared by linear and nonlinear fits."""
