"""
Searching over combiners
========================

A grid search compares seven combiners on the digits dataset. With ``memory=`` on the pipeline, the
networks of each fold are trained only once.
"""

import tempfile
import time

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skens import (
    ArithmeticCombiner,
    GeometricCombiner,
    MajorityCombiner,
    VotingClassifier,
    WassersteinCombiner,
)

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=0)

grid = [
    {"wassersteincombiner": [ArithmeticCombiner(), GeometricCombiner(), MajorityCombiner()]},
    {"wassersteincombiner__reg": ["auto", 0.2], "wassersteincombiner__max_iter": [5, 50]},
]
print(f"Training 8 networks on each of 3 folds of {len(X_train)} digits, and on all of them ...")
start = time.perf_counter()
with tempfile.TemporaryDirectory() as cache:
    pipe = make_pipeline(
        StandardScaler(),
        VotingClassifier(n_estimators=8, random_state=0),
        WassersteinCombiner(),
        memory=cache,  # the first candidate trains the networks, and the others reuse them
    )
    scoring = ["accuracy", "neg_log_loss"]
    search = GridSearchCV(pipe, grid, scoring=scoring, refit="neg_log_loss", cv=3)
    search.fit(X_train, y_train)
seconds = time.perf_counter() - start

results, names = search.cv_results_, []
print(f"\n{'combiner, mean over the folds':45}{'accuracy':>9}{'log loss':>10}{'fit (s)':>9}")
for index, setting in enumerate(results["params"]):
    combiner = pipe.set_params(**{"wassersteincombiner": WassersteinCombiner(), **setting})[-1]
    names.append(repr(combiner))
    print(
        f"{combiner!r:45}{results['mean_test_accuracy'][index]:9.3f}"
        f"{-results['mean_test_neg_log_loss'][index]:10.3f}{results['mean_fit_time'][index]:9.2f}"
    )

best = search.best_estimator_
accuracy, loss = best.score(X_test, y_test), log_loss(y_test, best.predict_proba(X_test))
print(f"\nThe search took {seconds:.0f} s and chose {best[-1]!r}.")
print(f"On {len(X_test)} test digits: accuracy {accuracy:.3f}, log loss {loss:.3f}.")

# %%
# When the members are copies of one net, the barycenter is as good as the geometric mean, and a
# large ``reg`` makes it worse. Only the first candidate's fit time includes training the networks.
_, (left, right) = plt.subplots(1, 2, figsize=(8, 3.2), sharey=True, layout="constrained")
left.bar_label(left.barh(names, -results["mean_test_neg_log_loss"]), fmt="%.3f", padding=3)
right.barh(names, results["mean_fit_time"], color="0.6")
left.set(title="Log loss")
left.margins(x=0.3)
left.invert_yaxis()
right.set(title="Seconds to fit a fold")
plt.show()
