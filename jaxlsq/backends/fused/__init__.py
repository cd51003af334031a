"""A model, its derivatives and the solver as one scalar program, compiled by LLVM.

`model` reads the user's function and `solver` puts the solver around it. Both go through `lowering`
and `math` into the graph of `ir`, which `cpu` or `cuda` compiles and runs.
"""
