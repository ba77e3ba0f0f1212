"""Mixed precision reaches the module on every path, and leaves the weights in float32."""

import pytest
import torch
from torch import nn

from skens._data._data import read_data
from skens._training._course import Overseer
from skens._training._paths import choose_path
from skens._training._plan import Plan
from skens._training._precision import check_precision
from skens._training._run import Run
from tests.helpers import Net, Net64, batch_norm, classifier

SEEN = []


class Noting(nn.Module):
    def forward(self, x):
        SEEN.append(x.dtype)
        return x


class Together(Plan):
    together = True


def runs_of(blobs, module, precision, plan=None):
    data = read_data(*blobs, classify=True, whom="test")
    nets = [classifier(module, verbose=0) for _ in range(2)]
    return [
        Run(net, data, seed=seed, plan=plan, precision=precision) for seed, net in enumerate(nets)
    ]


@pytest.mark.parametrize("plan", [Plan(), Together()])
@pytest.mark.parametrize("reason", [None, "one by one"])
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_every_path_runs_the_module_in_that_type(blobs, precision, reason, plan):
    def module():
        return Net(middle=lambda: nn.Sequential(Noting(), batch_norm(), nn.Dropout(0.1)))

    runs = runs_of(blobs, module, precision, plan)
    tasks, found = choose_path(runs, reason, insist=True)
    assert found == reason
    SEEN.clear()
    for _, task in tasks:
        task(Overseer())
    assert set(SEEN) == {getattr(torch, precision or "float32")}
    for run in runs:
        assert {weights.dtype for weights in run.net.module_.parameters()} == {torch.float32}
        assert "forward" not in vars(run.net.module_)
        assert run.net.score(blobs[0].astype("float32"), blobs[1]) > 0.9


def test_the_values_of_the_parameter():
    assert [check_precision(v) for v in (False, True, "bfloat16")] == [None, *["bfloat16"] * 2]
    with pytest.raises(ValueError, match=r"mixed_precision='float16'.*'bfloat16'"):
        check_precision("float16")
    with pytest.raises(ValueError, match=r"mixed_precision='bf16'.*Did you mean 'bfloat16'"):
        check_precision("bf16")


def test_a_module_that_autocast_would_leave_alone_is_refused(blobs):
    with pytest.raises(ValueError, match=r"mixed_precision='bfloat16'.*float64"):
        runs_of(blobs, Net64, "bfloat16")
