"""Where a Jacobian's entries are, and how they follow from the slopes of its `Sparsity`.

This is worked out once for the indices that a program has, and serves every step that has those.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from jaxlsq.arrays import Array
from jaxlsq.quota import memory_for_matrices
from jaxlsq.solvers.iterative import MOST_TO_SOLVE
from jaxlsq.solvers.sparse.gram import gram_of
from jaxlsq.solvers.sparse.graph import Graph
from jaxlsq.solvers.sparse.groups import Groups
from jaxlsq.solvers.sparse.ordering import Elimination, Price
from jaxlsq.tracing.sparsity.slopes import Sparsity

BYTES_OF_TERM = 80
"""What an entry of J or of JᵀJ takes while its pattern is found."""
LONG_ROW, MOST_LONG_ROWS = 64, 100
"""A row is long from this many entries, if their pairs also outnumber all the entries of J."""
TURN_COST, LEAST_TURN_COST = 100, 2e6
"""In operations of BLAS: a turn of conjugate gradients for each entry of J, and its calls."""
TRIED_SHARE, FEWEST_TURNS = 0.5, 50
"""They may first take this share of a factor's time, if that is enough for so many turns."""


@dataclass
class _Link:
    """Terms of the chain rule. Each is a slope times an earlier entry, and adds to a new entry."""

    size: int
    """How many new entries there are."""
    slope: np.ndarray | None
    earlier: np.ndarray | None
    """Either is None if they are all ones."""
    entry: np.ndarray | None
    """None if each term is an entry of its own."""

    @property
    def is_ones(self) -> bool:
        return self.slope is None and self.earlier is None and self.entry is None

    @cached_property
    def _sums(self) -> tuple[np.ndarray, np.ndarray]:
        """The terms as a sparse matrix: its columns, and where each of its rows begins."""
        assert self.earlier is not None and self.entry is not None
        starts = np.searchsorted(self.entry, np.arange(self.size + 1))
        kind = np.int32 if max(starts[-1], self.earlier.max(initial=0)) < 2**31 else int
        return self.earlier.astype(kind), starts.astype(kind)

    def applied(self, slopes: Array, known: Array) -> Array:
        """The new entries, from those that are `known`."""
        terms = [] if self.slope is None else [slopes.take(self.slope)]
        if terms and self.earlier is not None and self.entry is not None:
            found = sparse.csr_array((terms[0], *self._sums), (self.size, len(known))) @ known
            if np.isfinite(found.sum()):
                return found
        terms += [] if self.earlier is None else [known.take(self.earlier)]
        found = times(*terms) if len(terms) > 1 else terms[0] if terms else None
        if self.entry is not None:
            found = np.bincount(self.entry, found)
        return np.ones(self.size) if found is None else found.astype(float, copy=False)


def ranges(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """So many consecutive numbers from each of the `firsts`."""
    if (total := int(counts.sum())) * BYTES_OF_TERM > memory_for_matrices():
        raise MemoryError(f"With these indices the Jacobian has {total:,} terms, too many to hold.")
    return np.arange(total) + np.repeat(firsts - (np.cumsum(counts) - counts), counts)


class Pattern:
    """Of the model's rows, then one for each of the `named` parameters, and then the `rest`.

    Those are the priors' other rows `(m, p)`, as flags.
    """

    def __init__(self, sparsity: Sparsity, indices: Array, named: Any, rest: np.ndarray) -> None:
        self.sparsity, self.size, self.rest = sparsity, sparsity.size, rest
        self.links: list[_Link] = []
        # The entries of every column of the sparsity, by the parameters; and then those of J.
        self._columns, self._counts = np.arange(self.size), np.ones(self.size, int)
        self._is_one, first, left_out = np.ones(self.size, bool), sparsity.points, 0
        self._width = first + sum(cut.operands for cut in sparsity.cuts if not cut.is_plain)
        for is_sum, operands, results, is_plain in sparsity.cuts:
            own, indices = np.split(indices, [operands if is_sum else results])
            places = np.flatnonzero(own >= 0)
            result, operand = (own[places], places) if is_sum else (places, own[places])
            self._link(result, first + operand, results, None if is_plain else left_out)
            first, left_out = first + operands, left_out + operands * is_plain
        skipped, before = len(self._counts), len(self._columns)
        self._link(points := np.arange(sparsity.points), points, sparsity.points, 0)
        self.counts = np.r_[self._counts[skipped:], np.ones(len(named), int), rest.sum(axis=1)]
        columns = np.r_[self._columns[before:], np.array(named, int), np.nonzero(rest)[1]]
        self.columns, self.rows = columns, np.repeat(np.arange(len(self.counts)), self.counts)
        self._numbered = sparse.csr_array(
            (np.arange(len(columns)), (self.rows, columns)), (len(self.counts), self.size)
        )
        del self._columns, self._counts, self._is_one

    def _link(self, results: np.ndarray, rows: np.ndarray, count: int, left_out: Any) -> None:
        """Append `count` rows. Each of the sparsity's `rows` adds to one of these `results`.

        So many rows before these are `left_out` of the slopes. It is None if these are too.
        """
        table, known = self.sparsity.pattern, self._counts
        places = ranges(table.indptr[rows], lengths := np.diff(table.indptr)[rows])
        column = table.indices[places]
        slope = self.sparsity.colours[column].astype(int) * self._width + np.repeat(rows, lengths)
        earlier = ranges((np.cumsum(known) - known)[column], each := known[column])
        keys = np.repeat(np.repeat(results.astype(int), lengths), each) * self.size
        keys += self._columns[earlier]
        order = np.argsort(keys, kind="stable")
        is_first = np.diff(keys := keys[order], prepend=-1) > 0
        link = _Link(
            int(is_first.sum()),
            None if left_out is None else np.repeat(slope - left_out, each)[order],
            None if self._is_one[earlier].all() else earlier[order],
            None if is_first.all() else np.cumsum(is_first) - 1,
        )
        self.links.append(link)
        self._is_one = np.r_[self._is_one, np.full(link.size, link.is_ones)]
        result, column = np.divmod(keys[is_first], self.size)
        self._columns = np.r_[self._columns, column]
        self._counts = np.r_[known, np.bincount(result, minlength=count)]

    def chained(self, slopes: Array) -> tuple[Array, Array]:
        """The entries of the cuts, and those of the model's rows. Zero cancels even a NaN."""
        known, first = np.ones(self.size + sum(link.size for link in self.links[:-1])), self.size
        for link in self.links:
            if link.is_ones and link is not self.links[-1]:
                first += link.size
                continue
            found = link.applied(slopes, known)
            if link is not self.links[-1]:
                known[first : (first := first + link.size)] = found
        return known, found

    def pulled(self, slopes: Array, cotangent: Array) -> Array:
        """A gradient by the `slopes`, from one by the entries of the model's rows."""
        known, gradient = self.chained(slopes)[0], np.zeros(slopes.size)
        rest = np.r_[np.zeros_like(known), cotangent]
        for link in self.links[::-1]:
            (rest, own), slope = np.split(rest, [len(rest) - link.size]), link.slope
            own, earlier = own if link.entry is None else own[link.entry], link.earlier
            if earlier is not None:
                through = own if slope is None else times(own, slopes.take(slope))
                rest, own = (
                    rest + np.bincount(earlier, through, len(rest)),
                    times(own, known[earlier]),
                )
            if slope is not None:
                gradient += np.bincount(slope, own, slopes.size)
        return gradient.reshape(slopes.shape)

    def matrix(self, entries: Array) -> Any:
        return _like(self._numbered, entries)

    @cached_property
    def groups(self) -> Groups:
        return Groups.of(self.rows, self.columns, (len(self.counts), self.size))

    @cached_property
    def pieces(self) -> np.ndarray:
        """For each column, the number of the part of the problem that no row links to another."""
        first = np.flatnonzero(self.rows[1:] == self.rows[:-1])
        links = np.ones(len(first), bool), (self.columns[first], self.columns[first + 1])
        return csgraph.connected_components(sparse.coo_array(links, (self.size,) * 2), False)[1]

    @cached_property
    def long_rows(self) -> np.ndarray:
        """Those that would fill JᵀJ, as a constraint on a mean does. They are kept out of it."""
        rows = np.flatnonzero((self.counts > LONG_ROW) & (self.counts**2 > len(self.columns)))
        return rows if len(rows) <= MOST_LONG_ROWS else rows[:0]

    @cached_property
    def _short(self) -> Any:
        """The other rows, with each entry's number in place of its value."""
        return self._numbered[np.delete(np.arange(len(self.counts)), self.long_rows)]

    @cached_property
    def _graph(self) -> Graph:
        flags = _like(self._short, np.ones(self._short.nnz, bool))
        return Graph(flags.T.tocsr() @ flags + sparse.eye_array(self.size, dtype=bool))

    @cached_property
    def _least_price(self) -> Price:
        """What can be told of the factor of JᵀJ before its order is sought."""
        pairs = np.sum(np.diff(self._short.indptr).astype(float) ** 2)
        if (needed := min(pairs, self.size**2) * BYTES_OF_TERM / 2) > memory_for_matrices():
            return Price(np.inf, needed)
        return Price.of(np.array([self._graph.tangle]), np.zeros(1))

    @cached_property
    def elimination(self) -> Elimination | None:
        """That of JᵀJ; None if that, or its factor, would not fit in memory."""
        if self._least_price.bytes > memory_for_matrices():
            return None
        found = Elimination(self._graph)
        vars(self).pop("_graph", None)
        return found if found.price.bytes <= memory_for_matrices() else None

    @cached_property
    def spare_turns(self) -> int:
        """Those of conjugate gradients that are worth trying before a factor that is dear."""
        if self._least_price.bytes > memory_for_matrices():
            return 0
        turn = TURN_COST * (len(self.columns) + self.size) + LEAST_TURN_COST
        if (turns := TRIED_SHARE * self._least_price.operations / turn) < FEWEST_TURNS:
            turns = (
                TRIED_SHARE * self.elimination.price.operations / turn if self.elimination else 0
            )
        return 0 if turns < FEWEST_TURNS else int(min(turns, MOST_TO_SOLVE))

    @cached_property
    def gram(self) -> Callable[[Array], Array]:
        """From the entries of J to those of JᵀJ, in the order of the `elimination`."""
        assert self.elimination is not None
        return gram_of(self._short, self.elimination, memory_for_matrices() / BYTES_OF_TERM)


def _like(matrix: Any, entries: Array) -> Any:
    return sparse.csr_array((entries, matrix.indices, matrix.indptr), matrix.shape)


def times(a: Array, b: Array) -> Array:
    """Their product, which is zero wherever one of them is."""
    found = a * b
    return found if np.isfinite(found.sum()) else np.where((a == 0) | (b == 0), 0, found)
