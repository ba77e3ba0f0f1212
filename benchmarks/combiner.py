"""WassersteinCombiner.transform against POT's barycenter row by row, at equal sweeps."""

import numpy as np
import ot
from common import describe_machine, header, row, timed

from skens import WassersteinCombiner

MEMBERS, SWEEPS, REG, REPEATS = 5, 50, 0.1, 7
SIZES = {10: (20_000, 300), 80: (5_000, 300), 1000: (200, 5)}  # labels: our rows, and POT's


def with_pot(proba, cost):
    # POT's fastest method. With no threshold it runs every sweep, as tol=None does.
    options = {"numItermax": SWEEPS, "stopThr": 0, "warn": False}
    return np.array([ot.bregman.barycenter(members.T, cost, REG, **options) for members in proba])


def compare(n_labels, dtype):
    rng = np.random.default_rng(0)
    n_rows, n_pot_rows = SIZES[n_labels]
    points = rng.normal(size=(n_labels, 8))
    cost = ot.dist(points)
    cost = (cost / cost.max()).astype(dtype)
    proba = rng.dirichlet(np.ones(n_labels), size=(n_rows, MEMBERS)).astype(dtype)
    combiner = WassersteinCombiner(cost=cost, reg=REG, max_iter=SWEEPS).fit(proba)
    ours, theirs = [], []
    for _ in range(REPEATS):
        found, seconds = timed(lambda: combiner.transform(proba))
        ours.append(seconds / n_rows)
        expected, seconds = timed(lambda: with_pot(proba[:n_pot_rows], cost))
        theirs.append(seconds / n_pot_rows)
    difference = np.abs(found[:n_pot_rows] - expected).max()
    if difference > 1e-4:
        raise SystemExit(f"The results differ by {difference}.")
    ours, theirs = np.median(ours), np.median(theirs)
    cells = f"{1e6 * ours:.1f}", f"{1e6 * theirs:.0f}", f"{theirs / ours:.1f}", f"{difference:.0e}"
    row(n_labels, np.dtype(dtype).name, *cells)


if __name__ == "__main__":
    describe_machine("POT", "numpy")
    header("Labels", "Type", "skens, µs a row", "POT, µs a row", "Ratio", "Largest difference")
    for n_labels in SIZES:
        for dtype in (np.float32, np.float64):
            compare(n_labels, dtype)
