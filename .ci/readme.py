"""Run the README's first example on the installed package, not on the checkout."""

import os
import re
import sys
from pathlib import Path

import skens

home = Path(skens.__file__).parent
assert home.is_relative_to(sys.prefix), f"skens was imported from {home}"
assert (home / "py.typed").exists(), "py.typed was not installed"

os.chdir(Path(__file__).parents[1])  # the example reads a file of the checkout
readme = Path("README.md").read_text("utf-8")
exec(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0], {})
