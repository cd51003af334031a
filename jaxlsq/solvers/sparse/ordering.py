"""The order in which a sparse symmetric matrix is eliminated, and the dense fronts that it has.

The nodes of its `Graph` are taken by least degree. So small blocks, such as the points of a bundle,
go first. The columns are then gathered into *fronts*, with as many stored zeros as are cheaper than
more calls of BLAS.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxlsq.solvers.sparse.graph import Graph

SEED = 24
"""Fronts begin with up to so many columns."""
FRONT_COST, STORE_COST, MOVE_COST, SCALAR_COST = 6e5, 70, 80, 10
"""In operations of BLAS: Python's calls for a front; keeping an entry, and passing one on to the
parent; and an operation of scalar code."""
SCALAR_ENTRY = 50
"""Such operations that it takes to hand the scalar code one entry."""


class Front(NamedTuple):
    own: slice
    """The columns that it eliminates, in the new order."""
    later: np.ndarray
    """The later ones that they touch. With its own, those are its members."""
    pivots: int
    """How many it has of its own."""
    parent: int
    inside: np.ndarray
    """Where those later ones stand among the parent's members."""
    source: np.ndarray
    row: np.ndarray
    column: np.ndarray
    """The matrix's entries that it takes, and their places among its members."""


class Price(NamedTuple):
    """Of a factor by fronts."""

    operations: float
    bytes: float
    """With the entries of its inverse."""

    @classmethod
    def of(cls, own: np.ndarray, rest: np.ndarray) -> "Price":
        """For fronts that eliminate so many columns, and touch so many more."""
        entries = 2 * own @ (own + rest) + 4 * np.max(own + rest) ** 2
        return cls(_cost(own, rest).sum(), 8 * entries)


class Elimination:
    """Of a matrix with this graph. Its entries are the upper triangle's, by columns."""

    def __init__(self, graph: Graph) -> None:
        pattern, order = graph.pattern, graph.by_least_degree()
        self.upper, self.size = sparse.tril(pattern, format="csr").T, pattern.shape[0]
        self.rows = self.upper.indices.astype(int)
        self.columns = np.repeat(np.arange(self.size), np.diff(self.upper.indptr))
        self.diagonal = self.upper.indptr[1:] - 1
        self._keys = self.columns * self.size + self.rows
        self._node, edges = np.argsort(order)[graph.node], graph.edges[order][:, order]
        self._sizes = np.bincount(self._node)
        self._groups, scalar = _merged(edges, self._sizes, _seeds(edges, self._sizes))
        own, rest = np.array([[self._sizes[a].sum() for a in g] for g in self._groups], float).T
        self.price = Price.of(own, rest)
        self.is_thin = (
            SCALAR_COST * (scalar + SCALAR_ENTRY * len(self.rows)) < self.price.operations
        )
        """Whether a factorisation entry by entry is the faster."""
        self.idle: list[Any] = []
        """Such factors that are no longer in use, whose analysis can serve again."""
        self.kept: list[Any] = []
        """The like for the factor by fronts."""

    def places(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Those of entries on or above the diagonal."""
        return np.searchsorted(self._keys, columns.astype(int) * self.size + rows)

    @cached_property
    def order(self) -> np.ndarray:
        """The columns as they are eliminated."""
        return np.argsort(self._ranks[self._node], kind="stable")

    @cached_property
    def _ranks(self) -> np.ndarray:
        return np.argsort(np.concatenate([own for own, _ in self._groups]))

    @cached_property
    def fronts(self) -> list[Front]:
        """Each comes before its parent."""
        sizes = self._sizes[np.argsort(self._ranks)]
        firsts, position = np.cumsum(sizes) - sizes, np.argsort(self.order)
        ends = np.cumsum([0, *(self._sizes[own].sum() for own, _ in self._groups)])
        owner = np.repeat(np.arange(len(self._groups)), np.diff(ends))
        members = []
        for i, (_, rest) in enumerate(self._groups):
            counts = sizes[rest := np.sort(self._ranks[rest])]
            later = np.repeat(firsts[rest] - np.cumsum(counts) + counts, counts)
            members.append(np.r_[ends[i] : ends[i + 1], later + np.arange(len(later))])
        pair = position[self.rows], position[self.columns]
        row, column = np.maximum(*pair), np.minimum(*pair)
        by_front = np.argsort(owner[column], kind="stable")
        sources = np.split(by_front, np.cumsum(np.bincount(owner[column]))[:-1])
        found = []
        for i, (all_, source) in enumerate(zip(members, sources, strict=True)):
            later = all_[(count := int(ends[i + 1] - ends[i])) :]
            parent = int(owner[later[0]]) if len(later) else -1
            places = np.searchsorted(all_, row[source]), column[source] - ends[i]
            inside = np.searchsorted(members[parent], later)
            found.append(
                Front(
                    slice(*ends[i : i + 2].tolist()), later, count, parent, inside, source, *places
                )
            )
        return found


def _cost(own: Any, rest: Any) -> Any:
    """That of a front which eliminates so many columns, and touches so many more."""
    operations = own * (rest**2 + own * rest + own**2 / 3)
    return operations + FRONT_COST + STORE_COST * own * (own + rest) + MOVE_COST * rest**2


def _parents(graph: Any) -> list[int]:
    """The elimination tree, by Liu's algorithm. A root's parent is one past the last node."""
    lower, count = sparse.tril(graph, -1, "coo"), graph.shape[0]
    parent, ancestor = [count] * count, [count] * count
    for row, node in zip(lower.row.tolist(), lower.col.tolist(), strict=True):
        while (above := ancestor[node]) < row:
            ancestor[node], node = row, above
        if above != row:
            ancestor[node] = parent[node] = row
    return parent


def _seeds(graph: Any, sizes: np.ndarray) -> np.ndarray:
    """For each node the last of its group: a connected part of the tree, or several siblings."""
    parents, held, last = _parents(graph), [*sizes.tolist(), SEED], [*range(len(sizes))]
    sibling: dict[int, int] = {}
    for node, parent in enumerate(parents):
        if held[parent] + held[node] <= SEED:
            held[parent], last[node] = held[parent] + held[node], parent
            continue
        if (other := sibling.get(parent)) is not None and held[other] + held[node] <= SEED:
            held[node], last[other] = held[node] + held[other], node
        elif other is not None and held[other] < held[node]:
            continue
        sibling[parent] = node
    for node in range(len(last))[::-1]:
        last[node] = last[last[node]]
    return np.array(last)


def _merged(graph: Any, sizes: np.ndarray, last: np.ndarray) -> tuple[list[Any], float]:
    """Each front's own nodes and the later ones that it touches, with every child before it.

    Also gives about how many operations a factor with no stored zeros takes.
    """
    lasts, group = np.unique(last, return_inverse=True)
    owns = sparse.csr_array((np.ones(len(group), bool), (group, np.arange(len(group)))))
    touched, scalar = owns @ graph, 0.0
    children: list[list[Any]] = [[] for _ in range(len(lasts) + 1)]
    for i in range(len(lasts)):
        own, near = (m.indices[m.indptr[i] : m.indptr[i + 1]] for m in (owns, touched))
        rest = np.unique(np.concatenate([near, *(child[1] for child in children[i])]))
        rest = rest[group[rest] > i]
        count, beyond = int(sizes[own].sum()), int(sizes[rest].sum())
        kept: list[Any] = []
        scalar += count * (beyond + count / 3) ** 2
        for child in sorted(children[i], key=lambda child: -child[3]):
            more, reach = child[2:4]
            if _cost(count + more, beyond) < _cost(count, beyond) + _cost(more, reach):
                own, count, kept = np.r_[child[0], own], count + more, kept + child[4]
            else:
                kept.append(child)
        children[i] = []
        children[group[rest].min() if len(rest) else -1].append((own, rest, count, beyond, kept))
    found, waiting = [], children[-1]
    while waiting:
        found.append((front := waiting.pop())[:2])
        waiting += front[4]
    return found[::-1], scalar
