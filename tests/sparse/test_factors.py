"""Sparse factors against NumPy's dense inverse, on random patterns."""

import numpy as np
import pytest
from scipy import sparse

from jaxlsq.solvers.sparse.cholesky import Frontal, Thin
from jaxlsq.solvers.sparse.ordering import Elimination


@pytest.mark.parametrize("seed", range(12))
def test_solves_pivots_and_entries_of_the_inverse(seed):
    rng = np.random.default_rng(seed)
    nodes, block = rng.integers(1, 300), rng.integers(1, 4)
    edges = rng.random((nodes, nodes)) < rng.choice([0, 0.5, 2, 8]) / nodes
    edges[0] |= seed % 3 == 0
    flags = np.kron(edges | edges.T | np.eye(nodes, dtype=bool), np.ones((block, block), bool))
    matrix = flags * rng.normal(size=flags.shape)
    matrix = matrix + matrix.T + np.diag(4 * abs(matrix).sum(axis=1) + 4 * abs(matrix).sum(axis=0))
    elimination, inverse = Elimination(sparse.csr_array(flags)), np.linalg.inv(matrix)
    places, sides = (elimination.rows, elimination.columns), rng.normal(size=(len(matrix), 2))
    for kind in Thin, Thin, Frontal:
        factor = kind(elimination, matrix[places])
        np.testing.assert_allclose(factor.solve(sides), inverse @ sides, atol=1e-12)
        np.testing.assert_allclose(factor.solve(sides[:, 0]), inverse @ sides[:, 0], atol=1e-12)
        np.testing.assert_allclose(np.log(factor.pivots).sum(), np.linalg.slogdet(matrix)[1])
    np.testing.assert_allclose(factor.inverse_entries(), inverse[places], atol=1e-12)
