"""Bundle adjustment: twelve simulated cameras and a thousand points, with some false matches."""

import matplotlib.pyplot as plt
import numpy as np

import jaxlsq as lsq


def pixels(p, camera, point):
    """A camera has a centre, and a rotation as a Gibbs vector. All have one focal length."""
    turn, ray = p["turn"][camera], p["point"][point] - p["centre"][camera]
    twist = np.cross(turn, np.cross(turn, ray) + ray)
    seen = ray + 2 * twist / (1 + np.sum(turn**2, axis=1, keepdims=True))
    return p["focal"] * seen[:, :2] / seen[:, 2:]


rng, nearest = np.random.default_rng(0), np.arange(1000) * 8 // 1000
across = nearest + rng.uniform(1.5, 2.5, 1000)
truth = {
    "focal": 800.0,
    "turn": rng.normal(0, 0.1, (12, 3)),
    "centre": np.c_[0:12, rng.normal(0, 0.2, (12, 2))],
    "point": np.c_[across, rng.uniform(-2, 2, 1000), 7 + 2 * np.sin(across)],
}
camera, point = (nearest[:, None] + np.arange(5)).ravel(), np.arange(1000).repeat(5)
matches = rng.normal(pixels(truth, camera, point), 0.5)
matches[::97] += rng.normal(0, 20, matches[::97].shape)
errors = {"focal": 30, "turn": 0.01, "centre": 0.1, "point": 0.5}
start = {name: rng.normal(value, errors[name]) for name, value in truth.items()}

# One camera and the distance to another fix the frame and the scale.
held = {"turn[0]": truth["turn"][0], "centre[0]": truth["centre"][0], "centre[11,0]": 11}
fit = lsq.least_squares(
    lambda p: pixels(p, camera, point) - matches, start, fixed=held, loss="soft_l1", loss_scale=1
)
print(f"focal length {fit.params['focal']:.1f} ± {fit.stderr['focal']:.1f}; the truth is 800")

figure, ax = plt.subplots(figsize=(7.5, 4.5), layout="constrained")
ax.plot(*start["point"][:, ::2].T, ".", color="0.8", ms=3, label="start", zorder=0)
dots = ax.scatter(*fit.params["point"][:, ::2].T, c=fit.stderr["point"][:, 2], s=5, label="fit")
ax.plot(*fit.params["centre"][:, ::2].T, "kv", label="cameras")
figure.colorbar(dots, label="standard error of depth, m")
ax.set(xlabel="along the street, m", ylabel="depth, m")
ax.legend(frameon=False, loc="center left")
figure.savefig("bundle.png")
