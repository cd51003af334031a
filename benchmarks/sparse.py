"""Sparse fits beside GTSAM, and beside a plain Levenberg-Marquardt loop on SuperLU."""

import multiprocessing
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import jax
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from benchmarks import graphs
from benchmarks.datasets import DATA
from benchmarks.timing import once, race

FILES = {"M3500": "input_M3500_g2o.g2o", "sphere2500": "sphere2500.g2o"}
LATTICES = {"a lattice of 1,000 poses": 10}
OTHERS = {
    "bundle": graphs.bundle,
    "bundle × 10": partial(graphs.bundle, 200, 20_000),
    "smooth map": graphs.smooth_map,
    "smooth map × 10": partial(graphs.smooth_map, 810),
}


def numbers(name):
    if name in FILES:
        return graphs.read_g2o(DATA / "graphs" / FILES[name])
    return graphs.lattice(LATTICES[name])


def workload(name):
    return OTHERS[name]() if name in OTHERS else graphs.graph(*numbers(name))


def by_gtsam(name):
    """Functions that fit, and that give every pose's covariance."""
    import gtsam

    nodes, edges = numbers(name)
    kind = "SE3:QUAT" if (is_spatial := nodes.shape[1] > 4) else "SE2"
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "graph.g2o")).open("w") as file:
            for tag, rows, ends in ("VERTEX", nodes, 1), ("EDGE", edges, 2):
                form = " ".join(
                    [f"{tag}_{kind}"] + ["%d"] * ends + ["%.17g"] * (rows.shape[1] - ends)
                )
                np.savetxt(file, rows, form)
        graph, start = gtsam.readG2o(str(path), is_spatial)
    if is_spatial:
        graph.add(gtsam.NonlinearEqualityPose3(0, start.atPose3(0)))
    else:
        graph.add(gtsam.NonlinearEqualityPose2(0, start.atPose2(0)))

    def marginals(poses):
        found = gtsam.Marginals(graph, poses)
        return [found.marginalCovariance(i) for i in range(len(nodes))]

    def fit():
        poses = gtsam.LevenbergMarquardtOptimizer(graph, start).optimize()
        return 2 * graph.error(poses), poses

    return fit, marginals


def by_superlu(problem):
    """Each sighting's slopes are compiled. The damping falls by three, and rises by two."""
    camera, point, pixels = problem.args
    start = np.r_[problem.start["camera"].ravel(), problem.start["point"].ravel()]
    first = problem.start["camera"].size
    columns = np.c_[9 * camera[:, None] + range(9), first + 3 * point[:, None] + range(3)]

    def one(own):
        return graphs.projected(own[:9], own[9:])

    both = jax.jit(
        lambda flat: (jax.vmap(one)(flat[columns]), jax.vmap(jax.jacfwd(one))(flat[columns]))
    )
    pattern = columns.repeat(2, axis=0).ravel(), np.arange(0, 24 * len(camera) + 1, 12)

    def linearized(flat):
        values, slopes = map(np.asarray, both(flat))
        return (values - pixels).ravel(), sparse.csr_array((slopes.ravel(), *pattern))

    @jax.enable_x64(True)
    def fit():
        flat, damping, (residual, slopes), gain = start, 0.01, linearized(start), np.inf
        while not 0 <= gain < 1e-8 * (residual @ residual):
            gram = slopes.T @ slopes
            damped = (gram + damping * sparse.diags_array(gram.diagonal())).tocsc()
            trial = flat - splu(damped).solve(slopes.T @ residual)
            found = linearized(trial)
            if (gain := residual @ residual - found[0] @ found[0]) > 0:
                flat, (residual, slopes) = trial, found
            damping *= 1 / 3 if gain > 0 else 2
        return residual @ residual, flat

    return fit


def row(name):
    warnings.simplefilter("ignore")
    from jaxlsq import least_squares  # noqa: F401

    problem, peer, marginals = workload(name), None, None
    first, fit = once(problem.fit)
    if name not in OTHERS:
        peer, marginals = by_gtsam(name)
    elif name == "bundle":
        peer = by_superlu(problem)
    ours, *theirs = race(problem.fit, *filter(None, [peer]), rounds=4 if first < 5 else 1)
    _ = fit.errors
    errors = once(partial(getattr, problem.fit(), "errors"))[0]
    found = {"problem": name, "parameters": fit.layout.size, "steps": int(fit.steps)}
    found |= {"first call, s": first, "warm, s": ours, "all errors, s": errors}
    if peer:
        sse, poses = peer()
        found |= {"× peer": theirs[0] / ours, "sse over the peer's": f"{fit.sse / sse:.5f}"}
    if name == "M3500":
        found["errors, × peer"] = race(partial(marginals, poses), rounds=2)[0] / errors
    return found


def in_a_new_process(name):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(found := pool.submit(row, name).result(), file=sys.stderr, flush=True)
    return found


def run():
    names = [*(FILES if (DATA / "graphs").is_dir() else ()), *LATTICES, *OTHERS]
    return [*map(in_a_new_process, names)]
