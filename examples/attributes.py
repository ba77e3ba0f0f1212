"""
From attributes to classes
==========================

Two networks never see a digit's name. They learn which of a seven-segment display's bars it would
light, and a table of those attributes turns their scores into digits.
"""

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
# As a kernel, the table passes each bar's score to the digits that light it. That can't tell a 1
# from the digits that contain its bars. The likelihood also counts the bars that are dark.
combiners = {
    "Mean, kernel": ArithmeticCombiner(kernel=from_attributes(attributes)),
    "Barycenter, kernel": WassersteinCombiner(kernel=from_attributes(attributes)),
    "Barycenter, likelihood": WassersteinCombiner(
        kernel=from_attributes(attributes, likelihood=True)
    ),
}
for name, combiner in combiners.items():
    proba = combiner.fit(scores).predict_proba(scores)
    accuracy = np.mean(combiner.predict(scores) == y_test)
    print(f"{name:24} accuracy {accuracy:.3f}, log loss {log_loss(y_test, proba):.3f}")
