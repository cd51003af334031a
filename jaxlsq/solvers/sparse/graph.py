"""The graph of a sparse symmetric matrix. Columns with the same pattern are one node."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import spilu

CROWDED = 10
"""A node with so many times the root of all as its neighbours goes last, as in AMD."""
CELLS, LEAST_CELL = 1000, 8
"""A graph is divided into up to so many cells, of so many nodes on average at least."""
TANGLED = 50
"""A cell has 6 neighbours in a plane and 15 in space. With more than this it has no such place."""
BEST_CUT = 0.5
"""The least separator of a tangle is about this share of one that is drawn at random."""
SMALL_DEGREE = 100
"""A node with more neighbours is not eliminated with many others at once."""


class Graph:
    def __init__(self, pattern: Any) -> None:
        pattern.sort_indices()
        self.pattern, size = pattern, pattern.shape[0]
        hashes = pattern.astype(int) @ np.random.default_rng(0).integers(0, 2**62 // size, size)
        node = np.unique(hashes, return_inverse=True)[1]
        # Ties in the degree are best broken in the user's order, which often follows a grid.
        self.node = np.argsort(np.argsort(np.unique(node, return_index=True)[1]))[node]
        """Each column's."""
        self.edges = _contracted(pattern, self.node)
        self._is_crowded = _is_crowded(self.edges)
        self._others = np.flatnonzero(~self._is_crowded)

    @cached_property
    def _inner(self) -> Any:
        """The edges between nodes that are not crowded."""
        return self.edges[self._others][:, self._others] if self._is_crowded.any() else self.edges

    def by_least_degree(self) -> np.ndarray:
        """The nodes as they are to be eliminated."""
        order = _by_least_degree(self._inner)
        return np.r_[self._others[order], np.flatnonzero(self._is_crowded)]

    @cached_property
    def tangle(self) -> float:
        """About how many columns fill in completely, if links are as if drawn at random; else zero.

        No order saves such a factor, so its price is known before one is sought.
        A separator between two sets has as many nodes as their largest matching (König, 1931).
        """
        rng, edges, count = np.random.default_rng(0), self._inner, len(self._others)
        if (cells := min(CELLS, count // LEAST_CELL)) <= TANGLED:
            return 0.0
        seeds = rng.choice(count, cells, replace=False)
        nearest = csgraph.dijkstra(edges, True, seeds, True, True, min_only=True)[2]
        cell = np.unique(nearest, return_inverse=True)[1]
        is_tangled = np.diff(_contracted(edges, cell).indptr) > TANGLED
        side = (is_tangled * rng.choice([-1, 1], len(is_tangled)))[cell]
        if not side.any():
            return 0.0
        left, right = np.flatnonzero(side < 0), np.flatnonzero(side > 0)
        match = csgraph.maximum_bipartite_matching(edges[left][:, right], "column")
        sizes = np.bincount(self.node)[self._others]
        return BEST_CUT * np.minimum(sizes[left], sizes[right[match]])[match >= 0].sum()


def _is_crowded(edges: Any) -> np.ndarray:
    return np.diff(edges.indptr) > CROWDED * np.sqrt(edges.shape[0])


def _by_least_degree(edges: Any) -> np.ndarray:
    """SuperLU would take minutes over many small nodes between large ones, so those go at once."""
    if not (count := edges.shape[0]):
        return np.zeros(0, int)
    degree = np.diff(edges.indptr).astype(float)
    key = degree + np.random.default_rng(0).random(count)
    is_first = key == np.minimum.reduceat(key[edges.indices], edges.indptr[:-1])
    if (is_first := is_first & (degree <= SMALL_DEGREE)).sum() > count / 2:
        columns, rest = edges[:, ~is_first], np.flatnonzero(~is_first)
        edges = (columns[rest] + columns[is_first].T @ columns[is_first]).tocsr()
        inner = np.flatnonzero(~(is_last := _is_crowded(edges)))
        order = inner[_by_least_degree(edges[inner][:, inner])]
        return np.r_[np.flatnonzero(is_first), rest[order], rest[is_last]]
    # An incomplete factor that drops everything is SciPy's way to SuperLU's ordering alone.
    dominant = edges + count * sparse.eye_array(count)
    dominant = sparse.csc_matrix((dominant.data, dominant.indices, dominant.indptr))
    how = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    return np.argsort(spilu(dominant, 1, 1, None, "MMD_AT_PLUS_A", **how).perm_c)


def _contracted(edges: Any, group: np.ndarray) -> Any:
    """The edges between these groups of nodes."""
    members = sparse.csr_array((np.ones(len(group), bool), (np.arange(len(group)), group)))
    return (members.T @ edges @ members).tocsr()
