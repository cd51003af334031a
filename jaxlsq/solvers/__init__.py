"""The minimisers: plain JAX, written for one fit. The back ends decide how to run them."""
