"""The `jaxlsq` command: a thin adapter from data files to the fitting functions."""
