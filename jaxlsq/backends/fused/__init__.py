"""A model, its derivatives and the solver as one scalar program, compiled by LLVM.

`points` reads a model as a function of one point, and `objective` traces the solver around it.
`interpret` turns both into a `graph` of scalar operations, `layouts` puts loops over points and
fits around that, `llvm` prints it, and `cpu` compiles and runs it.
"""
