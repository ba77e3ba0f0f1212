"""Mixed precision reaches the module on every path, and leaves the weights in float32."""

import pytest
import torch
from torch import nn

import skens
from tests.helpers import Net, Net64, batch_norm, classifier

SEEN, ROUNDED = [], []


class Noting(nn.Module):
    def forward(self, x):
        SEEN.append(x.dtype)
        return x


class NotingCriterion(nn.CrossEntropyLoss):
    def forward(self, output, y):
        ROUNDED.append(torch.equal(output, output.bfloat16().float()))
        return super().forward(output, y)


@pytest.mark.parametrize("cls", [skens.VotingClassifier, skens.FusionClassifier])
@pytest.mark.parametrize("vectorize", [True, False])
@pytest.mark.parametrize("mixed", [False, True, "bfloat16"])
def test_every_path_runs_the_module_in_that_type(blobs, mixed, vectorize, cls):
    def module():
        return Net(middle=lambda: nn.Sequential(Noting(), batch_norm(), nn.Dropout(0.1)))

    SEEN.clear()
    ROUNDED.clear()
    net = classifier(module, criterion=NotingCriterion)
    ensemble = cls(net, 2, vectorize=vectorize, mixed_precision=mixed, random_state=0).fit(*blobs)
    assert ensemble.vectorized_ == vectorize
    assert set(SEEN[-24:]) == {torch.bfloat16 if mixed else torch.float32}
    if cls is skens.VotingClassifier:  # whose criterion gets the module's own output
        assert set(ROUNDED) == {bool(mixed)}
    for net in ensemble.estimators_:
        assert {weights.dtype for weights in net.module_.parameters()} == {torch.float32}
        assert "forward" not in vars(net.module_)
    assert ensemble.score(*blobs) > 0.9


@pytest.mark.parametrize(
    ("module", "mixed", "message"),
    [
        (Net, "float16", r"mixed_precision='float16'.*'bfloat16'"),
        (Net, "bf16", r"mixed_precision='bf16'.*Did you mean 'bfloat16'"),
        (Net64, "bfloat16", r"mixed_precision='bfloat16'.*float64"),
    ],
)
def test_what_would_not_run_in_bfloat16_is_refused(blobs, module, mixed, message):
    with pytest.raises(ValueError, match=message):
        skens.VotingClassifier(classifier(module), 2, mixed_precision=mixed).fit(*blobs)
