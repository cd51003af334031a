"""`jit(vmap(...))` of the solver, which takes any model, on any device that JAX has."""
