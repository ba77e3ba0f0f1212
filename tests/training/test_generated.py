"""Generated jobs train in a stack as they do one by one, or fall back.

For a longer run: SKENS_CASES=5000 ./run test tests/training/test_generated.py -rP
"""

import copy
import os
from collections import Counter

import pytest
import torch
from numpy.testing import assert_allclose

from tests.training.grammar import generate
from tests.training.layers import LAYERS

N_CASES = int(os.environ.get("SKENS_CASES", 160))
N_PARTS = 2


def state_of(net):
    """All that training changes in a net."""
    return {
        "module": net.module_.state_dict(),
        "attributes": [getattr(layer, "steps", 0) for layer in net.module_.modules()],
        "criterion": [net.criterion_.state_dict(), getattr(net.criterion_, "calls", 0)],
        "optimizer": net.optimizer_.state_dict()["state"],
        "rates": [group["lr"] for group in net.optimizer_.param_groups],
        "history": [{key: row[key] for key in row if key != "dur"} for row in net.history],
    }


def counts_of(net):
    """What training changes in a net by the same amount, whatever it draws."""
    states = net.optimizer_.state_dict()["state"]
    return {
        "counters": [each for each in net.module_.buffers() if not each.is_floating_point()],
        "trained": {index: state.get("step", 0) for index, state in states.items()},
        "batches": net.history[:, "train_batch_count"],
    }


def assert_close(first, second):
    torch.testing.assert_close(first, second, atol=1e-7, rtol=1e-5, check_dtype=False)


def check(case):
    """Compare the two paths on a case, and return why it was not stacked, or None."""
    stacked = case.fit("auto")
    modules = [net.module_ for net in stacked.estimators_]
    logs = {int(module.key): [layer.log for layer in module.logged()] for module in modules}
    looped = case.fit(False, logs=logs)
    summary = state_of if case.is_repeatable else counts_of
    assert_close(*([summary(net) for net in each.estimators_] for each in (stacked, looped)))

    for first, second in zip(*list(logs.values())[:2], strict=True):
        assert not first.any() or not torch.equal(first, second), "the members share their draws"
    if not case.is_repeatable and not stacked.make_plan().together:
        changed = case.fit("auto", keep=int(modules[0].key))
        # Members that fall back draw in another order, from a step that depends on all of them.
        if "go different ways" not in f"{stacked.fallback_reason_} {changed.fallback_reason_}":
            assert_close(state_of(changed.estimators_[0]), state_of(stacked.estimators_[0]))
        assert not torch.equal(changed.estimators_[1].module_.first.weight, modules[1].first.weight)

    X = case.data()[0][:4]
    one_by_one = copy.copy(stacked).set_params(vectorize=False)
    assert_allclose(stacked.predict_members(X), one_by_one.predict_members(X), atol=1e-9)
    return stacked.fallback_reason_


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.filterwarnings("ignore:.* diverged")  # a few in thousands do, on both paths
@pytest.mark.parametrize("part", range(N_PARTS))
def test_generated_cases(part):
    reasons, cases = Counter(), list(map(generate, range(part, N_CASES, N_PARTS)))
    for case in cases:
        try:
            reasons[check(case)] += 1
        except Exception as error:
            raise AssertionError(f"{case} fails") from error
    print(*(f"{count:6} {why or 'stacked'}" for why, count in reasons.most_common()), sep="\n")  # noqa: T201
    assert reasons[None] >= 0.8 * len(cases)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(331, id="a second pass takes a new branch after the criterion was called"),
        pytest.param(2165, id="soft boosting with L1Loss starts at one row's target"),
    ],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_rare_case(seed):
    assert check(generate(seed)) is None


def test_the_quick_run_has_nearly_every_layer():
    used = {name for seed in range(N_CASES) for name in generate(seed).layers}
    assert len(used) > 0.9 * len(LAYERS)
