"""Fitted nets as modules: their own modules, and the step from the outputs to predictions."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from skorch import NeuralNet, NeuralNetBinaryClassifier
from skorch.dataset import Dataset
from torch import nn
from torch.utils.data import DataLoader

from skens._export._dense import DenseStack, dense_design
from skens._export._parts import (
    Formula,
    Part,
    SideBySide,
    check_not_overridden,
    check_width,
    contiguous_copy,
    is_recorded,
    refusal,
    unscale,
)
from skens._export._rows import call_module
from skens._training._batches import loader_options
from skens._training._head import Head
from skens._training._skorch import deep_copy
from skens._utils._tensors import Cast, float_type, map_tensors, tensors_in, with_tensors
from skens._utils._typing import TensorTree

_INFERENCE_METHODS = ("infer", "evaluation_step", "get_iterator", "get_dataset")
_INTO_THE_MODULE = "Move that work into the module's forward"


class Nets(Part):
    """The outputs of nets with one `group_key`, with a first axis of members."""

    def __init__(self, nets: Sequence[NeuralNet]) -> None:
        super().__init__()
        modules = [_copied_module(net) for net in nets]
        stacks = dense_design(modules[0]) is not None
        self.members = DenseStack(modules) if stacks else nn.ModuleList(modules)
        self.kinds = nets[0].input_kinds_
        self.width = getattr(nets[0], "n_features_in_", None)
        self.encoding = None  # the digest of its encoder, unless that leaves the table as it is
        if hasattr(nets[0], "encoder_") and not (encoder := nets[0].encoder_)._passes_through:
            self.width, self.encoding = len(encoder.get_feature_names_out()), encoder._digest

    def forward(self, X: TensorTree) -> torch.Tensor:
        """Outputs of shape (n_members, n_rows, n_outputs), in the dtype of the next steps."""
        check_width(X, self.width)
        X = self._cast(X)
        if isinstance(self.members, DenseStack):
            return self.widened(self.members(X))
        # Each member gets a copy, since a module may change its input in place.
        outputs = [call_module(module, map_tensors(torch.clone, X)) for module in self.members]
        rows = tensors_in(X)[0].shape[0]
        # A module that ends in squeeze() has dropped the axis of rows from a batch of one.
        return self.widened(torch.stack([output.reshape(rows, -1) for output in outputs]))

    def _cast(self, X: TensorTree) -> TensorTree:
        tensors, dtype = tensors_in(X), float_type(self.members)
        if not is_recorded():  # it checks values, which a graph can't
            return Cast(self.kinds, dtype, tensors[0].device)(X)
        types = [dtype if kind == "float" else getattr(torch, kind) for kind in self.kinds]
        return with_tensors(X, [x.to(types[index]) for index, x in enumerate(tensors)])


def _module_of(net: NeuralNet) -> nn.Module:
    return getattr(net.module_, "_orig_mod", net.module_)  # without torch.compile's wrapper


def _copied_module(net: NeuralNet) -> nn.Module:
    return deep_copy(_module_of(net)).cpu()


def check_net(net: NeuralNet, methods: Sequence[str] = ()) -> None:
    """Refuse a net that does more to a row than pass it to its module."""
    check_not_overridden(net, [*_INFERENCE_METHODS, *methods], _INTO_THE_MODULE)
    loader, options = loader_options(net, training=False)
    for name, customized in {
        "dataset": net.dataset is not Dataset,
        "iterator_valid": loader is not DataLoader,
        "iterator_valid__collate_fn": options.get("collate_fn") is not None,
    }.items():
        if customized:
            raise refusal(
                net,
                f"its {name} may change the rows on their way to the module",
                f"{_INTO_THE_MODULE}; or, to give the export the batches that the loader would "
                f"make, set {name} back to its default on each fitted net",
            )


def encodings(part: nn.Module) -> set[str | None]:
    """The encoders whose matrices the nets inside an exported part take; None for plain numbers."""
    return {each.encoding for each in part.modules() if isinstance(each, Nets)} or {None}


def group_key(net: object) -> tuple | None:
    """What the nets of a `nets_module` must share. None for all but nets that skens has trained."""
    if not (isinstance(net, NeuralNet) and hasattr(net, "head_")):
        return None
    unique = id(net) if callable(net.predict_nonlinearity) else None
    module = _module_of(net)
    reading = net.input_kinds_, float_type(module), getattr(net, "n_features_in_", None)
    encoding = net.encoder_._digest if hasattr(net, "encoder_") else None
    return unique, net.head_, reading, encoding, hasattr(net, "target_scale_"), dense_design(module)


def nets_module(nets: Sequence[NeuralNet], *, scores: bool) -> nn.Module:
    """The predictions, or the scores, of nets of one `group_key`, side by side."""
    head, nonlinearity = Head(**nets[0].head_), nets[0].predict_nonlinearity
    steps: list[nn.Module] = [Nets(nets)]
    if callable(nonlinearity) and not scores:
        steps.append(_Nonlinearity(nonlinearity, head))
    else:
        steps.append(Formula(_apply_head, head, scores))
    if hasattr(nets[0], "target_scale_"):
        scale, mean = np.array([[[n.target_scale_], [n.target_mean_]] for n in nets]).swapaxes(0, 1)
        steps.append(Formula(unscale, shift=mean, scale=scale))
    return nn.Sequential(*steps, Formula(_members_to_columns))


def scores_module(nets: Sequence[NeuralNet]) -> nn.Module:
    """The scores of any nets, side by side."""
    for net in nets:
        check_net(net)
    groups = itertools.groupby(nets, group_key)
    return SideBySide(nets_module(list(group), scores=True) for _, group in groups)


def _apply_head(output: torch.Tensor, head: Head, scores: bool) -> torch.Tensor:
    if head.link == "softmax":  # the head's own bound is too small a number for ONNX
        output = output.maximum(output.new_tensor([torch.finfo(output.dtype).tiny]))
    values = head._replace(flat=False).scores(output)
    return values if scores else head.prediction(values)


def _members_to_columns(values: torch.Tensor) -> torch.Tensor:
    return contiguous_copy(values.transpose(0, 1)).flatten(1)


class _Nonlinearity(nn.Module):
    """One net's own `predict_nonlinearity`, in place of its head."""

    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor], head: Head) -> None:
        super().__init__()
        self.function, self.head = copy.deepcopy(function), head

    def forward(self, output: torch.Tensor) -> torch.Tensor:
        values = self.function(output[0, :, 0] if self.head.flat else output[0])
        values = values.reshape(1, output.shape[1], -1)
        one_column = self.head.task == "binary" and values.shape[2] == 1
        return torch.cat([1 - values, values], dim=2) if one_column else values


class SkorchNet(Part):
    """What skorch's own `predict_proba` gives, which for a regressor is its `predict`."""

    def __init__(self, net: NeuralNet, *, as_member: bool) -> None:
        super().__init__()
        check_net(net, ("predict_proba", "forward", "forward_iter"))
        self.module = _copied_module(net)
        self.function = copy.deepcopy(net.predict_nonlinearity)
        if self.function == "auto":
            criterion = getattr(net.criterion_, "_orig_mod", net.criterion_)
            self.function = next((f for c, f in _BY_CRITERION if isinstance(criterion, c)), None)
        self.binary = isinstance(net, NeuralNetBinaryClassifier)
        self.as_member = as_member

    def forward(self, X: TensorTree) -> torch.Tensor:
        """The net's result; as a classifier in an ensemble, a probability in each column."""
        dtype = float_type(self.module)
        X = map_tensors(lambda x: x.to(dtype if x.is_floating_point() else x.dtype, copy=True), X)
        values = self.widened(call_module(self.module, X))
        rows = tensors_in(X)[0].shape[0]
        if self.binary or not values.ndim:
            values = values.reshape(rows)
        values = values if self.function is None else self.function(values)
        if not self.as_member:
            return values
        if values.ndim == 3:
            values = values[:, :, 0] if values.shape[2] == 1 else values[:, 1]
        values = values.reshape(rows, -1)
        logarithms = (values.amin(1) < 0) & (values.amax(1) <= 0)
        return torch.where(logarithms[:, None], values.exp(), values)


def _both_outcomes(proba: torch.Tensor) -> torch.Tensor:
    return torch.stack([1 - proba, proba], dim=1)


def _both_from_logit(logits: torch.Tensor) -> torch.Tensor:
    return _both_outcomes(logits.sigmoid())


def _softmax(logits: torch.Tensor) -> torch.Tensor:
    return logits.softmax(-1)


_BY_CRITERION = (
    (nn.CrossEntropyLoss, _softmax),
    (nn.BCEWithLogitsLoss, _both_from_logit),
    (nn.BCELoss, _both_outcomes),
)
