"""One batch as a strategy's loss sees it: the same for one member and for a stack of them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

import torch
from skorch import NeuralNet
from torch import nn

from skens._stack._state import ModuleState, has_hooks
from skens._training._batches import Batch
from skens._training._head import Head
from skens._training._skorch import overridden, scale_targets, temporarily
from skens._utils._tensors import map_tensors
from skens._utils._typing import TensorTree

# Criteria that judge each row alone, so that one call can serve all members.
_ROWWISE = (
    nn.BCELoss,
    nn.BCEWithLogitsLoss,
    nn.CrossEntropyLoss,
    nn.GaussianNLLLoss,
    nn.HuberLoss,
    nn.L1Loss,
    nn.MSELoss,
    nn.MultiLabelSoftMarginLoss,
    nn.MultiMarginLoss,
    nn.NLLLoss,
    nn.PoissonNLLLoss,
    nn.SmoothL1Loss,
)
Weights = torch.Tensor | None
# The members' first outputs, and for each member its other outputs if the module returns a tuple.
Outputs = tuple[torch.Tensor, Sequence[tuple[TensorTree, ...] | None]]


def split_output(output: TensorTree) -> Outputs:
    """One member's prediction, and whatever else its module returned."""
    return (output[0], [output[1:]]) if isinstance(output, tuple) else (output, [None])


class Step:
    """A batch and the members' output for it, as :meth:`Plan.loss` is given them.

    Only skens makes a `Step`. If the plan trains the members `together`, every tensor but `X` has a
    leading member axis. Otherwise all have that axis when the members are stacked, and none has it
    when they train one by one, so index from the last axis.

    Attributes
    ----------
    X : torch.Tensor or dict of torch.Tensor
        The input of the modules.
    y : torch.Tensor of shape ([n_members,] n_rows, ...)
        The targets, in the form that the net's criterion takes.
    weights : torch.Tensor of shape ([n_members,] n_rows) or None
        The row weights from `sample_weight` and `class_weight`.
    output : torch.Tensor of shape ([n_members,] n_rows, ...)
        The modules' output for `X`.
    training : bool
        False on a validation batch.
    """

    def __init__(
        self,
        nets: Sequence[NeuralNet],
        head: Head,
        batch: Batch,
        outputs: Outputs,
        forward: Callable[[TensorTree], Outputs],
        *,
        training: bool,
        stacked: bool = False,
        shared: bool = False,
        same_loss: bool = False,
    ) -> None:
        self._head, self.training = head, training
        self.X, self.y, self.weights, self._rows = batch
        self.output, self._extras = outputs
        self._prediction = self.output  # what scoring callbacks are shown; a loss may replace it
        self._nets, self._forward, self._stacked, self._shared = nets, forward, stacked, shared
        self._same_loss = same_loss
        if shared:
            self.y, self.weights = map_tensors(self._for_each_member, (self.y, self.weights))

    def _for_each_member(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.expand(len(self._nets), *tensor.shape)

    @property
    def scores(self) -> torch.Tensor:
        """`output` as logits, or as a regressor's values, with the outputs on the last axis."""
        return self._head.scores(self.output)

    def forward(self, X: TensorTree) -> torch.Tensor:
        """The modules' output for another input of the shape of `X`."""
        output, self._extras = self._forward(X)
        return output

    def _to_scores(self, values: torch.Tensor) -> torch.Tensor:
        """Values in the units of `y` as scores, which differ where the net scales its targets."""
        net = self._nets[0]
        scaled = hasattr(net, "target_scale_")
        return scale_targets(net, values) if scaled else values.to(self.output)

    def loss(self, output: torch.Tensor) -> torch.Tensor:
        """Each member's loss for `output`, by its net's criterion and with the row weights."""
        return self._loss(output, self.weights, summed=False)

    def squared_error(self, scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Each member's mean squared error over rows and outputs, with the row weights."""
        errors = (scores - targets).square().mean(-1)
        return (errors if self.weights is None else errors * self.weights).mean(-1)

    def _negative_gradient(self, scores: torch.Tensor) -> torch.Tensor:
        """The negative gradient of each row's loss at `scores`.

        It is y - F for the squared error, and onehot(y) - softmax(F) for the cross-entropy. If
        `scores` are part of a graph, so is the result.
        """
        criterion = self._nets[0].criterion_
        summable = _reduces(criterion) and not overridden(self._nets[0], ["get_loss"])
        # torch can't differentiate the hinge loss twice; that derivative is zero.
        linked = scores.requires_grad and not isinstance(criterion, nn.MultiMarginLoss)
        with torch.enable_grad():
            scores = scores if linked else scores.detach().requires_grad_()
            loss = self._loss(self._head.output(scores), None, summed=summable).sum()
            (gradient,) = torch.autograd.grad(loss, scores, retain_graph=True, create_graph=linked)
        if not summable and getattr(criterion, "reduction", None) != "sum":
            rows, outputs = scores.shape[-2:]
            gradient = gradient * (rows if self._head.task == "multiclass" else rows * outputs)
        return gradient.to(self.output) * (-0.5 if isinstance(criterion, nn.MSELoss) else -1.0)

    def _penalties(self) -> torch.Tensor | float:
        """Zero, with the gradient of whatever the net's own `get_loss` adds to its criterion."""
        if not (self.training and overridden(self._nets[0], ["get_loss"])):
            return 0.0
        loss = self._loss(self.output.detach(), None, summed=False)
        return loss - loss.detach()

    def _loss(self, output: torch.Tensor, weights: Weights, *, summed: bool) -> torch.Tensor:
        lead = self._nets[0]
        if not self._stacked:
            return self._member_loss(0, output, self.X, self.y, weights, summed)
        if self._same_loss and torch.is_tensor(self.y):
            reduce = functools.partial(_reduce, output.shape[:2], weights, summed)
            return _get_loss(lead, output.flatten(0, 1), self.y.flatten(0, 1), None, True, reduce)
        # Each criterion gets ordinary tensors, which it may view or change in place.
        outputs, losses = [member_copy(output, index) for index in range(len(output))], []
        for index, member_output in enumerate(outputs):
            X = self.X if self._shared else map_tensors(operator.itemgetter(index), self.X)
            y, row_weights = member_copy((self.y, weights), index)
            losses.append(self._member_loss(index, member_output, X, y, row_weights, summed))
        if output is self._prediction and any(each._version for each in outputs):
            self._prediction = torch.stack(outputs)  # as scorers would see it in skorch's loop
        return torch.stack(losses)

    def _member_loss(
        self,
        index: int,
        output: torch.Tensor,
        X: TensorTree,
        y: TensorTree,
        weights: Weights,
        summed: bool,
    ) -> torch.Tensor:
        extras = self._extras[index] if index < len(self._extras) else None
        plain = weights is None and not summed
        reduce = None if plain else functools.partial(_reduce, output.shape[:1], weights, summed)
        net = self._nets[index]
        y_pred = output if extras is None or takes_one_output(net) else (output, *extras)
        return _get_loss(net, y_pred, y, X, self.training, reduce)


def member_copy(stacked: TensorTree, index: int) -> TensorTree:
    """One member's part of stacked tensors, as contiguous tensors of its own."""
    return map_tensors(lambda x: x[index].clone(memory_format=torch.contiguous_format), stacked)


def has_stock_criterion(net: NeuralNet) -> bool:
    """Whether the net's criterion is one of torch's own, without hooks."""
    return type(net.criterion_) in _ROWWISE and not has_hooks(net.criterion_)


def have_same_loss(nets: Sequence[NeuralNet]) -> bool:
    """Whether one call of the first net's loss, on all members' rows, can serve them all."""
    if not all(has_stock_criterion(net) and takes_one_output(net) for net in nets):
        return False
    states = [ModuleState(net.criterion_) for net in nets]
    return _reduces(nets[0].criterion_) and all(
        (state.signature, state.numbers) == (states[0].signature, states[0].numbers)
        and all(map(torch.equal, state.tensors, states[0].tensors))
        for state in states[1:]
    )


def takes_one_output(net: NeuralNet) -> bool:
    """Whether the net's loss is one of torch's own, which has no use for further outputs."""
    return type(net.criterion_) in _ROWWISE and not overridden(net, ["get_loss"])


def _reduces(criterion: object) -> bool:
    return getattr(criterion, "reduction", None) in ("mean", "sum", "batchmean")


def _get_loss(
    net: NeuralNet,
    y_pred: TensorTree,
    y: TensorTree,
    X: TensorTree,
    training: bool,
    reduce: Callable[..., torch.Tensor] | None,
) -> torch.Tensor:
    """The net's own loss, with `reduce` in place of its criterion's reduction."""
    get_loss = type(net).get_loss  # the instance's is the strategy's, during a step
    if reduce is None:
        return get_loss(net, y_pred, y, X=X, training=training)
    criterion = net.criterion_
    if not (isinstance(criterion, nn.Module) and hasattr(criterion, "reduction")):
        raise _weights_error(criterion)
    reduction, calls = criterion.reduction, []

    def hook(
        criterion: nn.Module, arguments: tuple[TensorTree, ...], losses: torch.Tensor
    ) -> torch.Tensor:
        calls.append(True)
        return reduce(criterion, reduction, arguments[-1], losses)

    with temporarily(criterion, reduction="none"), criterion.register_forward_hook(hook):
        loss = get_loss(net, y_pred, y, X=X, training=training)
    if not calls:
        raise _weights_error(criterion)
    return loss


def _weights_error(criterion: object) -> ValueError:
    return ValueError(
        f"sample_weight and class_weight need a loss for each row, which the net's "
        f"criterion={type(criterion).__name__} does not give. Use a criterion that honours "
        "reduction='none', as torch's do, and call it from get_loss."
    )


def _reduce(
    rows: tuple[int, ...],
    weights: torch.Tensor | None,
    summed: bool,
    criterion: nn.Module,
    reduction: str,
    y: torch.Tensor,
    losses: torch.Tensor,
) -> torch.Tensor:
    """Reduce over the last axis of `rows` as `reduction` would, with a weight on each row."""
    if not losses.ndim:
        raise _weights_error(criterion)
    table = losses.reshape(*rows[:-1], -1)  # each member's losses, row after row
    if weights is not None:
        table = (table.unflatten(-1, (rows[-1], -1)) * weights.unsqueeze(-1)).flatten(-2)
    if reduction == "none":
        return table.reshape(losses.shape)
    if summed or reduction == "sum":
        return table.sum(-1)
    if (
        isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss)
        and not y.is_floating_point()
        and (criterion.weight is not None or criterion.ignore_index >= 0)
    ):
        # These divide by the class weights of the rows that they don't ignore.
        shares = 1.0 if criterion.weight is None else criterion.weight[y]
        return table.sum(-1) / ((y != criterion.ignore_index) * shares).reshape(rows).sum(-1)
    return table.sum(-1) / rows[-1] if reduction == "batchmean" else table.mean(-1)
