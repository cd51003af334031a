"""Profile intervals and contours, held to the cost on a dense grid."""

import sys
import warnings

import numpy as np
from matplotlib.path import Path
from scipy import optimize, spatial, stats

from benchmarks.scenes import SCENES
from benchmarks.timing import show

CURVES, SIDE = 12, 200
"""For each scene; and the points along each side of a grid."""
AGREES = 0.02
"""As a share of the region's extent along the axis, on the grid's scale."""


class Grid:
    """The cost of one curve over its scene's box, which is the unit square here."""

    def __init__(self, scene, y, outside):
        self.scene, self.data = scene, (y, outside)
        self.is_log = np.array([0 < 100 * low <= high for low, high in scene.box])
        self.corners = self._bent(np.transpose(scene.box))
        self.points = self._spanning(np.zeros(2), np.ones(2))
        self.costs = self.cost(self.points)
        found = optimize.minimize(
            self.cost, self.points[np.nanargmin(self.costs)], method="Nelder-Mead",
            bounds=[(0, 1)] * 2, options={"xatol": 1e-7, "fatol": 1e-8},
        )  # fmt: skip
        self.least, self.best = found.fun, found.x

    def _bent(self, values):
        return np.where(self.is_log, np.log(np.where(self.is_log, values, 1)), values)

    def place(self, values):
        return (self._bent(values) - self.corners[0]) / np.ptp(self.corners, axis=0)

    def cost(self, places):
        bent = self.corners[0] + places * np.ptp(self.corners, axis=0)
        values = np.where(self.is_log, np.exp(bent * self.is_log), bent)
        return self.scene.cost(*self.data, values[..., 0], values[..., 1])

    @staticmethod
    def _spanning(low, high):
        return np.stack(np.meshgrid(*np.linspace(low, high, SIDE).T), axis=-1).reshape(-1, 2)

    def height(self, count, level=0.95):
        """How far the cost rises in the region of so many parameters."""
        scene, dof = self.scene, len(self.scene.x) - len(self.scene.truth)
        if scene.is_known or isinstance(scene.noise, str):
            return stats.chi2.ppf(level, count)
        return self.least * count * stats.f.ppf(level, count, dof) / dof

    def region(self, count):
        """The points in that region, on a grid that just holds it."""
        ceiling = self.least + self.height(count)
        inside, step = np.r_[self.points[self.costs < ceiling], [self.best]], 1 / SIDE
        for _ in range(2):
            margin = 3 * step + np.ptp(inside, axis=0) / 20
            low, high = np.clip([inside.min(0) - margin, inside.max(0) + margin], 0, 1)
            points, step = self._spanning(low, high), (high - low) / SIDE
            inside = np.r_[inside, points[self.cost(points) < ceiling]]
            if (high - low < 1.3 * np.ptp(inside, axis=0)).all():
                break
        return inside


def miss_of_ends(grid, ends):
    """`(2, 2)`: how far these ends of u and v are from the grid's, as shares of the width."""
    inside = grid.region(1)
    right = np.array([inside.min(axis=0), inside.max(axis=0)])
    return abs(grid.place(ends) - right) / np.ptp(right, axis=0)


def miss_of_outline(grid, line):
    """How far the region strays out of the outline, or the outline from the region."""
    inside, line = grid.region(2), grid.place(line)
    # A needle may pass between the points of a grid.
    beside = np.linspace(-1, 1, 21)[:, None, None] * np.diag(np.ptp(inside, axis=0) * AGREES / 2)
    needles = np.linspace(line[:-1], line[1:], 9).reshape(-1, 1, 2) + beside.reshape(-1, 2)
    needles = needles.reshape(-1, 2).clip(0, 1)
    needles = needles[grid.cost(needles) < grid.least + 1.001 * grid.height(2)]
    inside, line = (points / np.ptp(inside, axis=0) for points in (np.r_[inside, needles], line))
    dense = np.linspace(line[:-1], line[1:], 200).reshape(-1, 2)
    left_out = spatial.KDTree(dense).query(inside[~Path(line).contains_points(inside)])[0]
    # Between islands the outline goes and comes back along one line, which encloses nothing.
    _, which, counts = np.unique(line[:-1], axis=0, return_inverse=True, return_counts=True)
    is_edge = (counts[which] == 1) & np.roll(counts[which] == 1, -1)
    edges = np.linspace(line[:-1], line[1:], 3)[:, is_edge].reshape(-1, 2)
    return max(left_out.max(initial=0), spatial.KDTree(inside).query(edges)[0].max())


def misses(scene, curves=CURVES, seed=0):
    """Those of the ends `(curves, 2, 2)` and of the outlines, for the fits that converged."""
    ys, outside = scene.simulate(curves, seed)
    with warnings.catch_warnings(action="ignore"):
        fits = scene.fit(ys, outside)
        ends, lines = fits.conf_int(method="profile", of=["u", "v"]), fits.contour("u", "v")
    ends = np.transpose([ends["u"], ends["v"]])
    grids = ((i, Grid(scene, ys[i], outside[i])) for i in np.flatnonzero(fits.converged))
    found = [(miss_of_ends(grid, ends[i]), miss_of_outline(grid, lines[i])) for i, grid in grids]
    return map(np.array, zip(*found, strict=True))


def measure(name, curves=CURVES):
    row = {"experiment": name}
    for kind, miss in zip(("ends", "contours"), misses(SCENES[name], curves), strict=True):
        row[f"{kind} within 2%"] = f"{(miss <= AGREES).sum()} of {miss.size}"
        row[f"worst of the {kind}"] = f"{miss.max():.1%}"
    return row


def run(names=()):
    return [measure(name) for name in names or SCENES]


if __name__ == "__main__":
    print(show(run(sys.argv[1:])))
