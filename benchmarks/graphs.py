"""Sparse workloads: pose graphs, a bundle and a smooth map. All but the g2o files are simulated."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.transform import Rotation

import jaxlsq as lsq


class Workload(NamedTuple):
    residual: Any
    start: dict
    args: tuple
    options: dict

    def fit(self, **more):
        return lsq.least_squares(self.residual, self.start, self.args, **self.options | more)


def planar(p, first, second, seen, root):
    """Each edge's error in the frame of its measurement, as g2o has it."""
    a, b = p["pose"][first], p["pose"][second]
    dx, dy, turn = (b - a).T
    cos, sin = jnp.cos(a[:, 2]), jnp.sin(a[:, 2])
    u, v = cos * dx + sin * dy - seen[:, 0], cos * dy - sin * dx - seen[:, 1]
    cos, sin, turn = jnp.cos(seen[:, 2]), jnp.sin(seen[:, 2]), turn - seen[:, 2]
    error = [cos * u + sin * v, cos * v - sin * u, (turn + np.pi) % (2 * np.pi) - np.pi]
    return jnp.einsum("eij,ej->ei", root, jnp.stack(error, axis=1))


def quaternion(vector):
    """(x, y, z, w) of a rotation vector."""
    angle = jnp.sqrt(jnp.sum(vector**2, -1, keepdims=True) + 1e-30)
    return jnp.concatenate([vector * jnp.sin(angle / 2) / angle, jnp.cos(angle / 2)], -1)


def composed(a, b):
    vector = a[..., 3:] * b[..., :3] + b[..., 3:] * a[..., :3] + jnp.cross(a[..., :3], b[..., :3])
    real = a[..., 3:] * b[..., 3:] - jnp.sum(a[..., :3] * b[..., :3], -1, keepdims=True)
    return jnp.concatenate([vector, real], -1)


def inverse(q):
    return q * np.array([-1, -1, -1, 1])


def rotated(q, v):
    return v + 2 * jnp.cross(q[..., :3], jnp.cross(q[..., :3], v) + q[..., 3:] * v)


def spatial(p, first, second, seen, root, facing):
    """A pose is a place, and a turn from the way that it was `facing` at the start."""
    place, q = p["pose"][:, :3], composed(facing, quaternion(p["pose"][:, 3:]))
    back, undone = inverse(q[first]), inverse(seen[:, 3:])
    shift = rotated(undone, rotated(back, place[second] - place[first]) - seen[:, :3])
    turn = composed(undone, composed(back, q[second]))
    sine = jnp.sqrt(jnp.sum(turn[:, :3] ** 2, -1, keepdims=True) + 1e-30)
    turn = turn[:, :3] * 2 * jnp.arctan(sine / turn[:, 3:]) / sine
    return jnp.einsum("eij,ej->ei", root, jnp.concatenate([shift, turn], 1))


def graph(nodes, edges):
    """From the numbers of a g2o file's lines, with the first pose held."""
    size, width = (3, 3) if nodes.shape[1] == 4 else (6, 7)
    information = np.zeros((len(edges), size, size))
    information[:, *np.triu_indices(size)] = edges[:, 2 + width :]
    root = np.linalg.cholesky(information, upper=True)
    args = *edges[:, :2].T.astype(int), edges[:, 2 : 2 + width].copy(), root
    start = nodes[:, 1:].copy()
    if size == 6:
        for q in args[2][:, 3:], start[:, 3:]:
            q /= np.linalg.norm(q, axis=1, keepdims=True)
        args, start = (*args, start[:, 3:]), np.pad(start[:, :3], ((0, 0), (0, 3)))
    held = {"fixed": {"pose[0]": start[0]}}
    return Workload(planar if size == 3 else spatial, {"pose": start}, args, held)


def read_g2o(path):
    lines = [line.split() for line in path.read_text().splitlines()]
    kinds = ("VERTEX", "EDGE")
    return [np.array([line[1:] for line in lines if line[0].startswith(k)], float) for k in kinds]


def lattice(side, seed=0):
    """The nodes and edges of a path through a cube, with half of the other neighbours joined."""
    rng, cells = np.random.default_rng(seed), np.indices((side,) * 3).reshape(3, -1).T
    for axis in (2, 1):
        is_back = np.ravel_multi_index(cells[:, :axis].T, (side,) * axis) % 2 == 1
        cells[is_back, axis] = side - 1 - cells[is_back, axis]
    turns = Rotation.random(len(cells), rng)
    first, second = np.nonzero(np.triu(abs(cells[:, None] - cells).sum(axis=2) == 1))
    kept = (second == first + 1) | (rng.random(len(first)) < 0.5)
    first, second = first[kept], second[kept]

    def noisy(places, turns, size):
        slip = Rotation.from_rotvec(rng.normal(0, size / 2, places.shape))
        return np.c_[rng.normal(places, size), (turns * slip).as_quat()]

    back = turns[first].inv()
    seen = noisy(back.apply(cells[second] - cells[first]), back * turns[second], 0.02)
    information = np.diag([0.02**-2] * 3 + [0.01**-2] * 3)[np.triu_indices(6)]
    edges = np.c_[first, second, seen, np.tile(information, (len(seen), 1))]
    return np.c_[np.arange(len(cells)), noisy(cells, turns, 0.3)], edges


def projected(camera, point):
    """A camera is a rotation vector, a shift, a focal length and two terms of distortion."""
    seen = rotated(quaternion(camera[..., :3]), point) + camera[..., 3:6]
    flat = seen[..., :2] / seen[..., 2:]
    radius = jnp.sum(flat**2, -1, keepdims=True)
    return camera[..., 6:7] * (1 + radius * (camera[..., 7:8] + radius * camera[..., 8:])) * flat


def reprojection(p, camera, point, pixels):
    return projected(p["camera"][camera], p["point"][point]) - pixels


def bundle(cameras=20, points=2_000, seed=0):
    """Cameras along a street, and points that five neighbours each see. Nothing is held."""
    rng = np.random.default_rng(seed)
    truth = np.c_[
        rng.normal(0, 0.1, (cameras, 3)), np.zeros((cameras, 3)), rng.normal(500, 10, cameras),
        rng.normal(0, 0.01, (cameras, 2)),
    ]  # fmt: skip
    centres = np.c_[np.arange(cameras), rng.normal(0, 0.3, (cameras, 2))]
    truth[:, 3:6] = -Rotation.from_rotvec(truth[:, :3]).apply(centres)
    first = np.arange(points) * (cameras - 4) // points
    places = rng.uniform([0, -3, 4], [4, 3, 10], (points, 3)) + first[:, None] * [1, 0, 0]
    camera, point = (first[:, None] + np.arange(5)).ravel(), np.arange(points).repeat(5)
    with jax.enable_x64(True):
        pixels = rng.normal(jax.jit(projected)(truth[camera], places[point]), 0.5)
    errors = [0.002] * 3 + [0.02] * 3 + [5, 0.002, 0.002]
    start = {"camera": rng.normal(truth, errors), "point": rng.normal(places, 0.1)}
    return Workload(reprojection, start, (camera, point, pixels), {})


def smoothed(p, t, y):
    decay = p["a"][..., None] * jnp.exp(-p["k"][..., None] * t)
    return (decay - y) / 5, jnp.diff(p["k"], axis=0) / 0.03, jnp.diff(p["k"], axis=1) / 0.03


def smooth_map(side=256, seed=0):
    """A decay in each pixel, with a penalty on the differences of its rate."""
    rng, t, (u, v) = np.random.default_rng(seed), np.linspace(0, 3, 8), np.indices((side, side))
    k, a = 1 + 0.5 * np.sin(u / 20) * np.cos(v / 30), rng.uniform(50, 150, (side, side))
    y = rng.normal(a[..., None] * np.exp(-k[..., None] * t), 5)
    return Workload(smoothed, {"a": 0 * a + 100, "k": 0 * k + 1}, (t, y), {})
