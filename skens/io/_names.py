"""Name the classes and functions in a file, and decide which of them may be loaded.

Those on the allowlist below load without `trusted`. They are named by their public package, so a
file still loads after a library moves a private module. None of them may evaluate code, import,
unpickle or open a file merely by being called. joblib's classes would create a folder, so they are
allowed only as the class of an object.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

Trusted = Callable[..., object] | str  # a class, a function or a dotted name

_SKLEARN = """calibration cluster compose covariance cross_decomposition decomposition
    discriminant_analysis dummy ensemble feature_extraction feature_selection frozen
    gaussian_process impute isotonic kernel_approximation kernel_ridge linear_model manifold metrics
    mixture model_selection multiclass multioutput naive_bayes neighbors neural_network pipeline
    preprocessing random_projection semi_supervised svm tree _loss"""
_SKLEARN_FUNCTIONS = ("feature_selection", "metrics", "metrics.pairwise", "preprocessing")
_FIRST_IMPORT = {  # the import that defines all of a package's classes
    "sklearn._loss": "sklearn.ensemble",
    "sklearn.impute": "sklearn.experimental.enable_iterative_imputer",
    "sklearn.model_selection": "sklearn.experimental.enable_halving_search_cv",
}
_LISTED = {
    "builtins": "abs bool bytes complex dict float int len list max min object print str sum tuple",
    "collections": "OrderedDict",
    "fnmatch": "fnmatch",
    "joblib": "Memory",
    "joblib._store_backends": "FileSystemStoreBackend",
    "numpy": "amax amin asarray clip max mean median min nan_to_num ravel reshape squeeze std sum",
    "sklearn.cluster._kmeans": "_kmeans_single_elkan _kmeans_single_lloyd",
    "sklearn.utils": "Bunch",
    "sklearn.utils._metadata_requests": "MetadataRequest MethodMetadataRequest",
    "skorch": "NeuralNet NeuralNetBinaryClassifier NeuralNetClassifier NeuralNetRegressor",
    "skorch.callbacks": "ParamMapper._default_schedule ParamMapper._epoch_at",
    "skorch.dataset": "Dataset ValidSplit",
    "skorch.helper": "DataFrameTransformer SliceDataset SliceDict _make_split",
    "skorch.setter": "optimizer_setter",
    "skorch.toy": "MLPModule",
    "skorch.utils": """freeze_parameter noop to_numpy to_tensor unfreeze_parameter _indexing_dict
        _indexing_list_tuple_of_data _indexing_ndframe _indexing_none _indexing_other""",
    "torch": "abs cos exp log log_softmax relu sigmoid sin softmax tanh",
    "torch.nn.modules.linear": "NonDynamicallyQuantizableLinear",
    "torch.nn.modules.module": "_WrappedHook",
    "torch.nn.modules.lazy": "LazyModuleMixin._infer_parameters LazyModuleMixin._lazy_load_hook",
    "torch.nn.utils.parametrizations": "_Orthogonal _OrthMaps _SpectralNorm _WeightNorm",
    "torch.nn.utils.parametrize": "ParametrizationList",
    "torch.nn.utils.spectral_norm": """SpectralNorm SpectralNormLoadStateDictPreHook
        SpectralNormStateDictHook""",
    "torch.nn.utils.weight_norm": "WeightNorm",
    "torch.optim.lr_scheduler": """CyclicLR._exp_range_scale_fn CyclicLR._triangular_scale_fn
        CyclicLR._triangular2_scale_fn""",
    "torch.utils.data": """BatchSampler DataLoader RandomSampler SequentialSampler Subset
        SubsetRandomSampler TensorDataset WeightedRandomSampler default_collate""",
    "torch.utils.hooks": "RemovableHandle",
}


def _subclass_of(base: type) -> Callable[[object], bool]:
    return lambda obj: isinstance(obj, type) and issubclass(obj, base)


def _routine_of(*modules: str) -> Callable[[object], bool]:
    return lambda obj: inspect.isroutine(obj) and obj.__module__ in modules


def _class_of(package: str) -> Callable[[object], bool]:
    return lambda obj: isinstance(obj, type) and obj.__module__.startswith(package)


_PUBLIC: dict[str, Callable[[object], bool]] = {  # which public names of each module are allowed
    "numpy": lambda x: isinstance(x, np.ufunc) or _subclass_of(np.generic)(x),
    "scipy.special": lambda x: isinstance(x, np.ufunc),
    "skorch.callbacks": _class_of("skorch.callbacks"),
    "torch.nn": lambda x: _subclass_of(torch.nn.Module)(x) and x is not torch.nn.DataParallel,
    "torch.nn.functional": _routine_of("torch.nn.functional", "torch._C._nn"),
    "torch.nn.init": _routine_of("torch.nn.init"),
    "torch.optim": _subclass_of(torch.optim.Optimizer),
    "torch.optim.lr_scheduler": _subclass_of(torch.optim.lr_scheduler.LRScheduler),
    **{
        f"skens.{p}": _class_of("skens")
        for p in ["combine", "costs", "ensemble", "nets", "transport"]
    },
    **{
        f"sklearn.{package}": lambda x: inspect.isfunction(x) and "sklearn.util" not in x.__module__
        for package in _SKLEARN_FUNCTIONS
    },
}
# Including private classes.
_WHOLE_PACKAGES = [f"sklearn.{package}" for package in _SKLEARN.split()]
_MODULES = sorted({*_LISTED, *_PUBLIC, *_WHOLE_PACKAGES})
_LIBRARIES = {module_name.partition(".")[0] for module_name in _MODULES}


@functools.cache
def _allowed_in(module_name: str) -> dict[str, object]:
    importlib.import_module(_FIRST_IMPORT.get(module_name, module_name.partition("._")[0]))
    module = sys.modules.get(module_name)
    found: dict[str, object] = {}
    if module_name in _WHOLE_PACKAGES:
        for name, part in sorted(sys.modules.copy().items()):
            if f"{name}.".startswith(f"{module_name}.") and ".tests" not in name:
                classes = [x for x in vars(part).values() if isinstance(x, type)]
                found |= {x.__name__: x for x in classes if _module_of(x) == name}
    if module_name in _PUBLIC:
        found |= {n: x for n, x in vars(module).items() if n[0] != "_" and _PUBLIC[module_name](x)}
    for name in _LISTED.get(module_name, "").split():
        found[name] = functools.reduce(lambda x, n: getattr(x, n, None), name.split("."), module)
    return {f"{module_name}.{name}": obj for name, obj in found.items() if obj is not None}


def _module_of(obj: object) -> str:
    module = getattr(obj, "__module__", None) or ""
    return "sklearn._loss._loss" if module == "_loss" else module  # its compiled name


def find_allowed(name: str) -> object:
    """Return the allowlisted class or function with this name, or None."""
    for module_name in _MODULES:
        if name.startswith(f"{module_name}.") and name in _allowed_in(module_name):
            return _allowed_in(module_name)[name]
    return None


def allowed_name(obj: Any) -> str | None:
    """Return the name of a class or function on the allowlist, or None for any other."""
    module = _module_of(obj)
    library = ".".join(module.split(".")[: 2 if module.startswith("sklearn.") else 1])
    candidates = [name for name in _MODULES if f"{name}.".startswith(f"{library}.")]
    for module_name in ["numpy", "scipy.special"] if isinstance(obj, np.ufunc) else candidates:
        if names := [name for name, each in _allowed_in(module_name).items() if each is obj]:
            return min(names, key=lambda name: (name != f"{module_name}.{obj.__name__}", name))
    return None


def is_compiled(cls: object) -> bool:
    """Return whether `cls` is a compiled scikit-learn class, whose constructor a file may call."""
    if not isinstance(cls, type) or not _module_of(cls).startswith("sklearn."):
        return False
    return sys.modules[_module_of(cls)].__file__.endswith((".so", ".pyd"))  # type: ignore[union-attr]


def is_user_function(function: object) -> bool:
    """Return whether `function` is a Python function from outside the allowlisted libraries."""
    library = _module_of(function).partition(".")[0]
    return inspect.isfunction(function) and library not in _LIBRARIES


def qualified_name(obj: Any) -> str:
    """Return the module and qualified name of a class or function."""
    name = obj.__name__ if inspect.isbuiltin(obj) else getattr(obj, "__qualname__", None)
    module = _module_of(getattr(obj, "__objclass__", obj))
    return f"{module}.{name or obj.__name__}"


def read_trusted(trusted: object) -> dict[str, Trusted]:
    """Normalize the `trusted` argument: each object, or its dotted name, by its name in a file."""
    given: Any = [] if trusted is None else trusted
    if isinstance(given, str | type) or not isinstance(given, Iterable):
        given = [given]
    pairs = list(given.items()) if isinstance(given, Mapping) else [(None, x) for x in given]
    for _, obj in pairs:
        if not (isinstance(obj, str) or (callable(obj) and hasattr(obj, "__name__"))):
            raise TypeError(
                f"trusted holds {obj!r:.60}, which is neither a class, a function nor a dotted "
                "name. List each one that you trust, such as trusted=[MyModule]."
            )
    return {name or (x if isinstance(x, str) else qualified_name(x)): x for name, x in pairs}


def find_trusted(names: list[str], trusted: dict[str, Trusted]) -> dict[str, object]:
    """Return the trusted object for each of `names` that has one.

    An object that has moved to another module is matched by the last part of its name, if that is
    unambiguous.
    """
    remaining = dict(trusted)
    found = {name: remaining.pop(name) for name in names if name in remaining}
    wanted = Counter(_basename(name) for name in names if name not in found)
    for name in names:
        matches = [obj for key, obj in remaining.items() if _basename(key) == _basename(name)]
        if name not in found and len(matches) == wanted[_basename(name)] == 1:
            found[name] = matches[0]
    return {name: _import_trusted(x) if isinstance(x, str) else x for name, x in found.items()}


def _basename(name: str) -> str:
    return name.rpartition(".")[2]


def _import_trusted(name: str) -> object:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ImportError(
            f"trusted names {name!r}, which can't be imported ({error}). Give the class or "
            "function itself."
        ) from error
