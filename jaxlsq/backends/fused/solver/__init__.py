"""The solver's jaxpr around a model, with the loops over points and fits."""
