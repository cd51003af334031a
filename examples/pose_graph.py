"""A simulated robot's path through streets, from its odometry and the places that it revisits."""

import matplotlib.pyplot as plt
import numpy as np

import jaxlsq as lsq


def relative(pose, first, second):
    """Each second pose as the first sees it."""
    (dx, dy, turn), facing = (pose[second] - pose[first]).T, pose[first, 2]
    cos, sin = np.cos(facing), np.sin(facing)
    return np.stack([cos * dx + sin * dy, cos * dy - sin * dx, turn], axis=1)


rng, count = np.random.default_rng(3), 2000
facing = np.cumsum(rng.integers(-1, 2, count) * (np.arange(count) % 5 == 4)) * np.pi / 2
places = np.cumsum(np.c_[np.cos(facing), np.sin(facing)], axis=0).round()
truth = np.c_[places, facing]
_, visit, place = np.unique(places + 0, axis=0, return_index=True, return_inverse=True)
again = np.flatnonzero(visit[place] != np.arange(count))
first, second = np.r_[0 : count - 1, visit[place][again]], np.r_[1:count, again]
noise = np.array([0.05, 0.05, 0.02])
seen = rng.normal(relative(truth, first, second), noise)

turned = truth[0, 2] + np.r_[0, np.cumsum(seen[: count - 1, 2])]
moves = (seen[: count - 1, 0] + 1j * seen[: count - 1, 1]) * np.exp(1j * turned[:-1])
odometry = np.c_[truth[0, :2] + np.cumsum(np.r_[0, moves]).view(float).reshape(-1, 2), turned]

fit = lsq.least_squares(
    lambda p: (relative(p["pose"], first, second) - seen) / noise,
    {"pose": odometry},
    fixed={"pose[0]": truth[0]},
)
pose, error = fit.params["pose"], np.hypot(*fit.stderr["pose"][:, :2].T)
print(f"{count:,} poses in {fit.steps} steps; the last is known to {error[-1]:.2f} m")

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 4.2), layout="constrained")
left.plot(*odometry[:, :2].T, lw=0.7)
dots = right.scatter(*pose[:, :2].T, c=error, s=3)
figure.colorbar(dots, label="standard error, m")
left.set(title="Odometry alone", aspect=1, xlabel="m", ylabel="m")
right.set(title="With the places revisited", aspect=1, xlabel="m")
figure.savefig("pose_graph.png")
