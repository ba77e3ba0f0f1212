"""
From attributes to classes
==========================

Two networks are trained without the digit labels. They predict attributes instead: which bars of a
seven-segment display the digit would light. A table of each digit's attributes turns their scores
into class probabilities.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

from skens import ArithmeticCombiner, VotingClassifier, WassersteinCombiner
from skens.costs import from_attributes

BARS = ["top", "upper right", "lower right", "bottom", "lower left", "upper left", "middle"]
LIT = "1111110 0110000 1101101 1111001 0110011 1011011 1011111 1110000 1111111 1111011"
attributes = pd.DataFrame([list(map(int, bars)) for bars in LIT.split()], columns=BARS)

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X / 16, y, train_size=300, random_state=0)
networks = VotingClassifier(n_estimators=2, random_state=0)
scores = networks.fit(X_train, attributes.to_numpy()[y_train]).transform(X_test)

# %%
# Used as a kernel, the table passes each bar's score to the digits that light it. That can't
# distinguish a 1 from the other digits that light the same two bars. With ``likelihood=True``, the
# unlit bars count too.
combiners = {
    "Mean, kernel": ArithmeticCombiner(kernel=from_attributes(attributes)),
    "Barycenter, kernel": WassersteinCombiner(kernel=from_attributes(attributes)),
    "Barycenter, likelihood": WassersteinCombiner(
        kernel=from_attributes(attributes, likelihood=True)
    ),
}
results = {}
for name, combiner in combiners.items():
    proba = results[name] = combiner.fit(scores).predict_proba(scores)
    accuracy = np.mean(combiner.predict(scores) == y_test)
    print(f"{name:24} accuracy {accuracy:.3f}, log loss {log_loss(y_test, proba):.3f}")

# %%
# Three test images, the bars that the networks predict for them, and each combiner's result.
CORNERS = np.array([(0, 2), (1, 2), (1, 1), (1, 0), (0, 0), (0, 1)])
ENDS = [(0, 1), (1, 2), (2, 3), (3, 4), (4, 5), (5, 0), (5, 2)]
bars = networks.predict_proba(X_test)
_, axes = plt.subplots(3, 5, figsize=(8, 4.5), width_ratios=[2, 1, 3, 3, 3], layout="constrained")
for digit, (photo, display, *panels) in zip([1, 3, 7], axes, strict=True):
    row = np.flatnonzero(y_test == digit)[0]
    photo.imshow(X_test[row].reshape(8, 8), cmap="gray_r")
    for ends, score in zip(ENDS, bars[row], strict=True):
        display.plot(*CORNERS[list(ends)].T, color="C3", lw=5, alpha=0.08 + 0.92 * float(score))
    display.set(aspect="equal", xlim=(-0.2, 1.2), ylim=(-0.2, 2.2))
    photo.axis("off")
    display.axis("off")
    for ax, proba in zip(panels, results.values(), strict=True):
        ax.bar(range(10), proba[row], color=np.where(np.arange(10) == digit, "C0", "0.7"))
        ax.set(xticks=range(10), yticks=[0, 1], ylim=(0, 1))
for ax, title in zip(axes[0, 2:], results, strict=True):
    ax.set_title(title, fontsize="medium")
plt.show()
