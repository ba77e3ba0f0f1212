"""Write the API reference from the packages' `__all__`, so that a new name appears by itself."""

import functools
import importlib
import inspect
import re
import shutil
from pathlib import Path

from sklearn.base import BaseEstimator

import skens

SECTIONS = {
    "Ensembles": "skens.ensemble",
    "Combiners": "skens.combine",
    "Nets": "skens.nets",
    "Costs": "skens.costs",
    "Plots": "skens.plot",
    "Files": "skens.io",
    "Base classes": "skens.base",
    "The solver": "skens.transport",
    "Functions": "skens",  # whatever no package above holds
}
HOOKS = re.compile("initialize_|notify|get_(iterator|loss|params_for|metadata_routing)")
SUBCLASS_HOOKS = {"make_plan", "pool"}  # documented on the base classes only


@functools.cache
def public_objects():
    """Each public class and function by its shortest name, with its section."""
    top = {*skens.__all__, *skens._LAZY}
    found = {}
    for section, package in SECTIONS.items():
        module = importlib.import_module(package)
        for name in sorted(top if module is skens else module.__all__):
            item = getattr(module, name)
            if not inspect.ismodule(item):
                found.setdefault(f"{'skens' if name in top else package}.{name}", (item, section))
    return found


def documented_members(cls):
    """The documented methods and properties that skens defines, in the class or its bases.

    Fitted attributes are left to the class's docstring. Hooks, and what a class only inherits, are
    left to the manuals of scikit-learn, skorch and torch.
    """
    names = set()
    for base in cls.__mro__:
        for name, value in vars(base).items():
            value = getattr(value, "fget", None) or getattr(value, "fn", value)
            ours = str(getattr(value, "__module__", "")).startswith("skens")
            if ours and value.__doc__ and not (name.startswith("_") or name.endswith("_")):
                names.add(name)
    if cls.__module__ != "skens.base":
        names -= SUBCLASS_HOOKS
    concrete = issubclass(cls, BaseEstimator) and not inspect.isabstract(cls)
    example = cls() if concrete else cls  # some methods depend on the parameters
    return sorted(name for name in names if hasattr(example, name) and not HOOKS.match(name))


def write_pages(app):
    folder = Path(app.srcdir) / "generated"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    tables = dict.fromkeys(SECTIONS, "")
    for name, (item, section) in public_objects().items():
        module, _, short = name.rpartition(".")
        kind = "class" if inspect.isclass(item) else "function"
        page = f"{short}\n{'=' * len(short)}\n\n.. currentmodule:: {module}\n\n"
        page += f".. auto{kind}:: {short}\n"
        if kind == "class" and (members := documented_members(item)):
            page += f"   :members: {', '.join(members)}\n"
        (folder / f"{name}.rst").write_text(page, "utf-8")
        tables[section] += f"   ~{name}\n"
    options = ".. autosummary::\n   :toctree: generated\n   :nosignatures:\n"
    app.config.api_tables = "".join(
        f"\n## {section}\n\n```{{eval-rst}}\n{options}\n{rows}```\n"
        for section, rows in tables.items()
    )


def append_tables(app, page, source):
    if page == "api":
        source[0] += app.config.api_tables


def escape_types(app, what, name, item, options, lines):
    """A shape such as ``(n_features_in_,)`` is no link, though it ends as one does."""
    for index, line in enumerate(lines):
        if re.match(r"\s*\*\*.+\*\* : ", line):
            head, _, kind = line.partition(" : ")
            lines[index] = head + " : " + re.sub(r"(?<=\w)_\b(?![^`]*`)", r"\\_", kind)


def setup(app):
    app.connect("autodoc-process-docstring", escape_types, priority=600)  # after numpydoc
    app.connect("builder-inited", write_pages)
    app.connect("source-read", append_tables)
    return {"parallel_read_safe": True}
