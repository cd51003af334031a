"""Sparse factors against NumPy's dense inverse, on random patterns."""

import numpy as np
import pytest
from scipy import sparse

from jaxlsq.solvers.sparse.cholesky import Frontal, Thin
from jaxlsq.solvers.sparse.gram import gram_of
from jaxlsq.solvers.sparse.graph import Graph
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
    elimination, inverse = Elimination(Graph(sparse.csr_array(flags))), np.linalg.inv(matrix)
    places, sides = (elimination.rows, elimination.columns), rng.normal(size=(len(matrix), 2))
    for kind in Thin, Thin, Frontal:
        factor = kind(elimination, matrix[places])
        np.testing.assert_allclose(factor.solve(sides), inverse @ sides, atol=1e-12)
        np.testing.assert_allclose(factor.solve(sides[:, 0]), inverse @ sides[:, 0], atol=1e-12)
        np.testing.assert_allclose(np.log(factor.pivots).sum(), np.linalg.slogdet(matrix)[1])
    np.testing.assert_allclose(factor.inverse_entries(), inverse[places], atol=1e-12)


@pytest.mark.parametrize("most", [0, np.inf])
@pytest.mark.parametrize("seed", range(6))
def test_the_gram_matrix_of_rows_that_come_in_blocks(seed, most):
    rng, size = np.random.default_rng(seed), 90
    kinds = [(200, 3, 4), (70, 1, 4), (5, 7, 2), (3, 2, 0), (100, 2, 1)][seed % 3 :]
    flags = np.vstack([
        np.repeat(rng.random((blocks, size)).argsort() < columns, rows, axis=0)
        for blocks, rows, columns in kinds
    ])  # fmt: skip
    flags = rng.permutation(flags)
    jacobian, numbered = flags * rng.normal(size=flags.shape), sparse.csr_array(flags, dtype=int)
    numbered.data = rng.permutation(numbered.nnz)
    entries = np.empty(numbered.nnz)
    entries[numbered.data] = jacobian[flags]
    elimination = Elimination(Graph(sparse.csr_array(flags.T @ flags | np.eye(size, dtype=bool))))
    expected = (jacobian.T @ jacobian)[elimination.rows, elimination.columns]
    np.testing.assert_allclose(gram_of(numbered, elimination, most)(entries), expected, atol=1e-12)


def test_only_a_graph_with_no_geometry_is_tangled():
    def tangle(first, second):
        links = sparse.coo_array((np.ones(len(first), bool), (first, second)), (size, size))
        return Graph((links + links.T + sparse.eye_array(size, dtype=bool)).tocsr()).tangle

    rng, nodes = np.random.default_rng(0), np.arange(size := 27_000)
    assert tangle(nodes[1:], rng.integers(nodes[1:])) == 0, "a tree"
    assert tangle(nodes.repeat(3), (nodes[:, None] + [1, 30, 900]).ravel() % size) == 0, "a grid"
    assert tangle(nodes.repeat(4), rng.integers(300, size=4 * size)) <= 300, "300 cameras"
    assert size / 10 < tangle(nodes.repeat(4), rng.integers(size, size=4 * size)) < size / 2
