"""
Coarse and fine models
======================

Three models each predict a coarse property of a digit, and are trained on plenty of data. A fourth
predicts all ten digits, but is trained on only 30 samples. The barycenter combines them without any
further labelled data.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from skens import ArithmeticCombiner, GeometricCombiner, WassersteinCombiner
from skens.costs import from_mapping

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X / 16, y, test_size=0.5, random_state=0)

questions = [
    {"even": [0, 2, 4, 6, 8], "odd": [1, 3, 5, 7, 9]},
    {"low": [0, 1, 2], "middle": [3, 4, 5, 6], "high": [7, 8, 9]},
    {"one loop": [0, 6, 9], "two loops": [8], "no loop": [1, 2, 3, 4, 5, 7]},
]
models, costs = [], []
for question in questions:
    answer = {digit: label for label, digits in question.items() for digit in digits}
    model = MLPClassifier(solver="lbfgs", alpha=1, max_iter=2000, tol=1e-3, random_state=0)
    models.append(model.fit(X_train, [answer[digit] for digit in y_train]))
    costs.append(from_mapping(question).for_labels(model.classes_))

X_few, _, y_few, _ = train_test_split(
    X_train, y_train, train_size=30, stratify=y_train, random_state=0
)
models.append(LogisticRegression().fit(X_few, y_few))
costs.append(None)  # it predicts the digits themselves, so it needs no cost

table = np.hstack([model.predict_proba(X_test) for model in models])


def show(name, proba):
    accuracy = np.mean(proba.argmax(axis=1) == y_test)
    print(f"{name:20} accuracy {accuracy:.3f}, log loss {log_loss(y_test, proba):.3f}")


show("The fine model", models[-1].predict_proba(X_test))
for Combiner in (ArithmeticCombiner, GeometricCombiner, WassersteinCombiner):
    combiner = Combiner(cost=costs).fit(table)
    show(Combiner.__name__, combiner.predict_proba(table))

# %%
# The first test image on which the barycenter disagrees with the fine model. Each coarse model
# rules out some digits, which leaves the true one, shown in blue.
row = np.flatnonzero(combiner.predict(table) != models[-1].predict(X_test))[0]
truth = y_test[row]
_, axes = plt.subplot_mosaic("x012;ffbb", figsize=(8, 4.5), layout="constrained")
axes["x"].imshow(X_test[row].reshape(8, 8), cmap="gray_r")
axes["x"].set(title=f"True label: {truth}", xticks=[], yticks=[])


def draw(ax, title, labels, proba, right):
    names = [str(label).replace(" ", "\n") for label in labels]
    ax.bar(range(len(names)), proba, tick_label=names, color=np.where(right, "C0", "0.7"))
    ax.set(title=title, ylim=(0, 1), yticks=[0, 0.5, 1])


for index, (question, model) in enumerate(zip(questions, models[:3], strict=True)):
    right = [truth in question[label] for label in model.classes_]
    proba = model.predict_proba(X_test)[row]
    draw(axes[str(index)], f"Coarse model {index + 1}", model.classes_, proba, right)
digits = combiner.classes_
draw(axes["f"], "The fine model", digits, table[row, -10:], digits == truth)
draw(axes["b"], "The barycenter", digits, combiner.predict_proba(table)[row], digits == truth)
plt.show()

# %%
# The transport plan shows how the fine model's probability mass was moved.
print("Mass moved from the fine model's digits (rows) to the barycenter's (columns):")
print(combiner.transport_plans(table, row, top=3)[3].round(2))
