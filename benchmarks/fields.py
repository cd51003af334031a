"""Which of the corpus's models take the kernel, and the wait for each one's first fit.

python -m benchmarks.fields [part of a name ...]
"""

import gc
import sys
import time

import numpy as np

import jaxlsq as lsq
from benchmarks.corpus import CORPUS, T
from benchmarks.timing import hardware, show

PLAIN = (
    lambda t, a, k, c: a * np.exp(-k * t) + c,
    lambda t, a, k, c: c + np.exp(-t * k) * a,
    lambda t, a, k, c: a * np.exp(-t / k) + c,
    lambda t, a, k, c: a * np.exp(-t / k) - c,
)
"""Each is a new program. The first pays for the imports, and the others' median is the unit."""


def simulated(model, x, truth):
    """Data with noise of a thousandth of their range, and a start that is 3% off."""
    clean = model(x, *truth)
    noise = np.random.default_rng(0).normal(0, 1e-3 * np.ptp(abs(clean)), clean.shape)
    return clean + noise, truth * (1 + 0.03 * (-1) ** np.arange(len(truth)))


def first_fit(model, x, truth):
    """Seconds of the processor's time, and the back end."""
    y, start = simulated(model, x, truth)
    # A full collection takes longer than a plain fit, and would fall on a model by chance.
    gc.collect()
    gc.freeze()
    began = time.process_time()
    fit = lsq.fit(model, x, y, list(start))
    return time.process_time() - began, fit.backend


def main(parts):
    unit = np.median([first_fit(model, T, np.array([3, 0.7, 1]))[0] for model in PLAIN][1:])
    rows = []
    for name, case in CORPUS.items():
        if not parts or any(part in name for part in parts):
            seconds, backend = first_fit(*case)
            rows.append({"model": name, "back end": backend, "s": seconds, "ratio": seconds / unit})
    fused = sum(row["back end"] == "fused" for row in rows)
    quick = sum(row["ratio"] <= 4 for row in rows)
    print(show(rows), hardware(), sep="\n\n")
    print(f"Of {len(rows)} models, {fused} take the kernel.")
    print(f"A plain decay waits {unit:.2f} s, and {quick} wait up to 4 times that.")


if __name__ == "__main__":
    main(sys.argv[1:])
