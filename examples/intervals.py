"""
Prediction intervals
====================

Five networks each predict a mean and a variance. The mean of their variances estimates the noise,
which more data would not remove (aleatoric uncertainty). The variance of their means reflects the
lack of data (epistemic uncertainty).
"""

import matplotlib.pyplot as plt
import numpy as np

from skens import NetRegressor, VotingRegressor

rng = np.random.default_rng(0)


def noise(x):
    return 0.05 + 0.08 * (x + 3)


def draw(n_rows):
    x = rng.uniform(-3, 3, n_rows)
    return x[:, None], rng.normal(np.sin(2 * x), noise(x))


(X, y), (X_test, y_test) = draw(2000), draw(10000)
ensemble = VotingRegressor(NetRegressor(distribution="normal"), n_estimators=5, random_state=0)
mean, std = ensemble.fit(X, y).predict(X_test, return_std=True)
print(
    f"The 90% interval covers {np.mean(np.abs(y_test - mean) <= 1.645 * std):.1%} of the test set."
)

# %%
# Within the training range, the aleatoric uncertainty follows the true noise. Outside it, the
# epistemic uncertainty grows, but far less than the error does: treat it as a warning, not as a
# bound.
x = np.linspace(-5, 5, 400)
mean, std = ensemble.predict(x[:, None], return_std=True)
parts = ensemble.predict_uncertainty(x[:, None])

_, (top, bottom) = plt.subplots(2, figsize=(7, 5.5), sharex=True, layout="constrained")
top.scatter(X, y, s=2, color="0.6", label="Training data")
top.fill_between(x, mean - 1.645 * std, mean + 1.645 * std, alpha=0.3, label="90% interval")
top.plot(x, mean, label="Prediction")
top.plot(x, np.sin(2 * x), "k:", label="True mean")
top.set(ylabel="y", ylim=(-2.5, 3.5))
top.legend(ncols=4, loc="upper center", fontsize="small")
bottom.plot(x, np.sqrt(parts.aleatoric), color="C1", label="Aleatoric")
bottom.plot(x, np.sqrt(parts.epistemic), color="C2", label="Epistemic")
bottom.plot([-3, 3], noise(np.array([-3, 3])), "k:", label="True noise")
bottom.set(xlabel="x", ylabel="Standard deviation")
bottom.legend(fontsize="small")
plt.show()
