"""
Three vendors, three taxonomies
===============================

Three vendors have each sent a CSV file of predictions for the same photos. One predicts species,
one predicts broad groups and skipped some photos, and one uses undocumented codes. The files here
are simulated.
"""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.metrics import accuracy_score, log_loss

from skens import WassersteinCombiner
from skens.costs import from_hierarchy

TAXONOMY = {"bird": ["crow", "owl"], "cat": ["lynx", "puma"], "dog": ["fox", "jackal", "wolf"]}
GROUP = {species: group for group, names in TAXONOMY.items() for species in names}
CODE = dict(zip(GROUP, ["K2", "K7", "K7", "K2", "K4", "K2", "K7"], strict=True))
rng = np.random.default_rng(0)
truth = pd.Series(rng.choice(list(GROUP), 1200)).rename(lambda index: f"photo{index}")


def write_file(path, answers, skill, fraction=1.0):
    hits = pd.get_dummies(answers).sample(frac=fraction, random_state=len(path.stem))
    proba = softmax(skill * (skill * hits + rng.normal(size=hits.shape)), axis=1)
    pd.DataFrame(proba, hits.index, hits.columns).round(3).to_csv(path, index_label="id")


with tempfile.TemporaryDirectory() as folder:
    write_file(Path(folder, "species.csv"), truth, skill=1.4)
    write_file(Path(folder, "groups.csv"), truth.map(GROUP), skill=2.5, fraction=0.8)
    write_file(Path(folder, "codes.csv"), truth.map(CODE), skill=2.5)
    files = {
        path.stem: pd.read_csv(path, index_col="id") for path in sorted(Path(folder).iterdir())
    }

# %%
# ``concat`` aligns the rows by id. Where a vendor skipped a photo it leaves NaN, and the combiner
# ignores that vendor for that photo. One cost from the taxonomy covers both documented vendors.
table = pd.concat(files, axis=1).loc[truth.index]
labelled, rest = truth.index[:200], truth.index[200:]
cost = from_hierarchy(TAXONOMY)
accuracies = {}


def show(name, proba):
    proba = pd.DataFrame(proba, columns=sorted(GROUP))
    accuracy = accuracies[name] = accuracy_score(truth[rest], proba.idxmax(axis=1))
    loss = log_loss(truth[rest], proba.div(proba.sum(axis=1), axis=0))
    print(f"{name:36} accuracy {accuracy:.3f}, log loss {loss:.3f}")


show("The species vendor alone", table["species"].loc[rest])
documented = table[["species", "groups"]]
show(
    "With the groups, no labels", WassersteinCombiner(cost=cost).fit_transform(documented.loc[rest])
)

# %%
# With 200 labelled photos, the combiner learns what the codes mean and how to weight each vendor.
combiner = WassersteinCombiner(cost={"species": cost, "groups": cost}, learn_cost=True, tune=True)
combiner.fit(table.loc[labelled], truth[labelled])
show("All three, learned from 200 labels", combiner.predict_proba(table.loc[rest]))

# %%
# Each step improves the accuracy, and the learned cost reveals which species each code stands for.
# The dots mark the true codes.
learned = combiner.costs_[combiner.member_names_.index("codes")].to_frame()
figure, (top, bottom) = plt.subplots(
    2, figsize=(7, 4.5), height_ratios=[2, 3], layout="constrained"
)
top.bar_label(top.barh(list(accuracies), list(accuracies.values())), fmt="%.3f", padding=3)
top.set(title="Accuracy", xlim=(0, 1.05), ylim=(2.6, -0.6))
image = bottom.imshow(learned, cmap="Blues", vmin=0, aspect="auto")
bottom.scatter(range(7), learned.index.get_indexer(learned.columns.map(CODE)), color="C1")
bottom.set_xticks(range(7), learned.columns)
bottom.set_yticks(range(3), learned.index)
bottom.set_title("The species behind each code, as learned")
figure.colorbar(image)
plt.show()
