"""
The flow of mass between labels
===============================

Three models classify one photo, each with different labels. The species model favours "wolf". The
other two say only that it is probably a feline, and probably a pet. The numbers are made up.
"""

import matplotlib.pyplot as plt
import pandas as pd

from skens import WassersteinCombiner
from skens.costs import from_mapping
from skens.plot import BarycenterDisplay

photo = {
    "species": {"cat": 0.3, "dog": 0.1, "lynx": 0.1, "wolf": 0.5},
    "family": {"feline": 0.85, "canine": 0.15},
    "home": {"pet": 0.9, "wild": 0.1},
}
table = pd.concat({name: pd.DataFrame([proba]) for name, proba in photo.items()}, axis=1)
cost = {
    "family": from_mapping({"feline": ["cat", "lynx"], "canine": ["dog", "wolf"]}),
    "home": from_mapping({"pet": ["cat", "dog"], "wild": ["lynx", "wolf"]}),
}

# %%
# The arithmetic and geometric means divide a coarse label's probability evenly among its species.
# The barycenter moves it to the species that agree with the other models. At convergence, all of
# each label's mass is transported.
combiner = WassersteinCombiner(cost=cost, reg=0.1, tol=1e-6, max_iter=10_000).fit(table)
display = BarycenterDisplay.from_estimator(combiner, table)
print(display.results.round(2))
plt.show()
