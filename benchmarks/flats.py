"""A simulated table of flats, with numbers, categories, dates, text and missing values.

`python -m benchmarks.flats > examples/flats.csv` writes the file of the README's example.
"""

import sys

import numpy as np
import pandas as pd

_REMARKS = {"quiet street": 0.04, "near the park": 0.06, "needs work": -0.15, "new kitchen": 0.08}
_REMARKS |= {"good light": 0.0, "shops nearby": 0.0, "no pets": 0.0, "shared garden": 0.02}


def flats(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    area = rng.lognormal(4.1, 0.4, n_rows).round()
    built = rng.integers(1890, 2024, n_rows).astype(float)
    district = rng.zipf(1.3, n_rows) % 60
    heating = rng.choice(4, n_rows, p=[0.45, 0.3, 0.15, 0.1])
    floor, lift = rng.integers(0, 8, n_rows), rng.random(n_rows) < 0.5
    listed = pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(0, 1400, n_rows), unit="D")
    remarks = rng.random((n_rows, len(_REMARKS))).argsort(axis=1)[:, :4]
    log_rent = (
        0.85 * np.log(area)
        + rng.normal(0, 0.2, 60)[district]
        + np.array([0, 0.03, 0.08, -0.1])[heating]
        + 0.15 * np.abs(built - 1965) / 60
        + np.where(lift, 0.015, -0.025) * floor
        + 0.05 * (listed.year - 2021)
        + np.array(list(_REMARKS.values()))[remarks].sum(axis=1)
        + rng.normal(3.2, 0.08, n_rows)
    )
    columns = {
        "id": [f"F{number:05}" for number in rng.permutation(n_rows)],
        "listed": listed.strftime("%Y-%m-%d"),
        "district": [f"D{number}" for number in district],
        "area": area,
        "built": np.where(rng.random(n_rows) < 0.15, np.nan, built),
        "floor": floor,
        "lift": lift,
        "heating": np.array(["gas", "district", "heat pump", None])[heating],
        "remarks": ["; ".join(row) for row in np.array(list(_REMARKS))[remarks]],
        "rent": np.exp(log_rent.to_numpy()).round(),
    }
    return pd.DataFrame(columns)


if __name__ == "__main__":
    flats(1200).to_csv(sys.stdout, index=False, float_format="%.0f", lineterminator="\n")
