"""Profile intervals and contours, held to the cost on a dense grid."""

import sys
import warnings

import numpy as np
import pandas as pd
from matplotlib.path import Path
from scipy import optimize, spatial, stats
from scipy.special import expit

import jaxlsq as lsq
from benchmarks import datasets
from benchmarks.scenes import SCENES
from benchmarks.timing import show

CURVES, SIDE = 12, 200
"""For each scene; and the points along each side of a grid."""
AGREES = 0.02
"""As a share of the region's extent along the axis, on the grid's scale."""
BLOCK = datasets.DATA / "field" / "doseresponse_crumb_data.csv"
VAST = 1e130
"""An ec50 beyond this or its inverse counts as an open end."""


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


def _cells(kind, miss):
    return {
        f"{kind} within 2%": f"{(miss <= AGREES).sum()} of {miss.size}",
        f"worst of the {kind}": f"{miss.max():.1%}",
    }


def measure(name, curves=CURVES):
    ends, outlines = misses(SCENES[name], curves)
    return {"experiment": name, **_cells("ends", ends), **_cells("contours", outlines)}


def hill_profile(dose, y, name, values):
    """The least sse of a Hill curve from 0 to 100, with its ec50 or its slope at these values."""
    doses, which, counts = np.unique(np.log(dose), return_inverse=True, return_counts=True)
    means, held = np.bincount(which, y) / counts, np.asarray(values)[:, None]

    def sse(other):
        slope, middle = (other, np.log(held)) if name == "ec50" else (held, other)
        curve = 100 * expit(slope[..., None] * (doses - middle[..., None]))
        return (curve - means) ** 2 @ counts + np.sum((y - means[which]) ** 2)

    if name == "ec50":
        grid = np.geomspace(1e-4, 1e5, 150) + 0 * held
        grid = np.c_[-grid[:, ::-1], grid]
    else:
        grid = (doses[:, None] - np.linspace(-12, 12, 40) / held[..., None]).reshape(len(held), -1)
        grid = np.sort(grid, axis=1).clip(-700, 700)
    for _ in range(3):
        least = (costs := sse(grid)).argmin(axis=1)[:, None]
        around = np.take_along_axis(grid, np.clip(least + np.r_[-1, 1], 0, grid.shape[1] - 1), 1)
        grid = np.linspace(*around.T, 21, axis=1)
    return costs.min(axis=1)


def hill_ends(dose, y):
    """By name, with no bounds but that the ec50 is positive. An end off the grid is open."""
    slopes, doses = np.geomspace(1e-3, 1e4, 200), np.unique(dose)
    middles = np.r_[np.geomspace(1 / VAST, VAST, 200), np.geomspace(1e-5, 1e7, 300)]
    grids = {
        "ec50": np.unique(np.r_[middles, doses * 1.0001, doses / 1.0001]),
        "slope": np.r_[-slopes[::-1], slopes],
    }
    costs = {name: hill_profile(dose, y, name, grid) for name, grid in grids.items()}
    least, dof, ends = min(each.min() for each in costs.values()), len(y) - 2, {}
    for name, grid in grids.items():
        around = grid[np.clip(costs[name].argmin() + np.r_[-1, 1], 0, len(grid) - 1)]
        least = min(least, hill_profile(dose, y, name, np.linspace(*around, 60)).min())
    ceiling = least * (1 + stats.f.ppf(0.95, 1, dof) / dof)
    for name, grid in grids.items():
        inside, ends[name] = np.flatnonzero(costs[name] < ceiling), []
        for i, step, edge in (
            (inside[0], -1, 0 if name == "ec50" else -np.inf),
            (inside[-1], 1, np.inf),
        ):
            if not 0 <= i + step < len(grid):
                ends[name].append(edge)
                continue
            fine = grid[[i, i + step]]
            for _ in range(2):
                fine = np.linspace(*fine, 60)
                last = np.flatnonzero(hill_profile(dose, y, name, fine) < ceiling)[-1]
                fine = fine[last : last + 2]
            ends[name].append(fine[0])
    return ends


def miss_of_hill(dose, y, ends):
    """`(2, 2)`: how far the `ends` by name are from the grid's, as shares of the grid's."""
    right, ours = (np.array([each["ec50"], each["slope"]]) for each in (hill_ends(dose, y), ends))
    ours[0] = np.where(ours[0] > VAST, np.inf, ours[0] * (ours[0] > 1 / VAST))
    with np.errstate(all="ignore"):
        return np.where(ours == right, 0, np.nan_to_num(abs(ours / right - 1), nan=1).clip(0, 1))


def real_misses(every=1):
    """Those of the curves of Crumb et al., but for the few that are all zeros and have no noise."""
    found = []
    for _, rows in [*pd.read_csv(BLOCK).groupby(["Compound", "Channel"])][::every]:
        if (y := rows.Response.to_numpy()).any():
            with warnings.catch_warnings(action="ignore"):
                fit = lsq.fit(lsq.models.hill, rows.Dose, y, fixed={"bottom": 0, "top": 100})
                found.append(miss_of_hill(rows.Dose.to_numpy(), y, fit.conf_int(method="profile")))
    return np.array(found)


def run(names=()):
    rows = [measure(name) for name in names or SCENES]
    if BLOCK.exists() and not names:
        rows.append({"experiment": "real Hill curves", **_cells("ends", real_misses())})
    return rows


if __name__ == "__main__":
    print(show(run(sys.argv[1:])))
