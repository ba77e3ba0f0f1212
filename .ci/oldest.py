"""Print pip constraints that hold each required package, but torch, at its declared floor."""

import sys
from pathlib import Path

import tomllib

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
# The newest pyarrow can't be imported beside the oldest NumPy, and doesn't declare that.
arrow = [x for x in project["project"]["optional-dependencies"]["test"] if x.startswith("pyarrow")]
for requirement in [*project["project"]["dependencies"], *arrow]:
    name, floor = requirement.split(">=")
    if name != "torch":  # its builds are chosen by SKENS_TORCH
        sys.stdout.write(f"{name}=={floor}\n")
