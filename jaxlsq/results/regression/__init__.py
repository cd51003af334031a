"""The results of regressions."""
