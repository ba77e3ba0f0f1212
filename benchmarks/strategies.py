"""Each strategy against torchensemble, with the same network and budget, over three seeds."""

from pathlib import Path

import numpy as np
import torch
import torchensemble
from skorch import NeuralNetClassifier

import skens
from benchmarks.common import (
    arguments,
    describe_machine,
    fast_loader,
    header,
    load_fashion,
    load_letter,
    quality,
    row,
    timed,
)
from benchmarks.networks import LeNet, SmallNet

MEMBERS, BATCH, LR, EPSILON = 5, 128, 0.003, 0.03
# For each strategy: skens's parameters, and the equivalent arguments of torchensemble's fit.
STRATEGIES = {
    "Voting": ({}, {}),
    "Bagging": ({}, {}),
    "Fusion": ({}, {}),
    "GradientBoosting": ({}, {}),
    "SoftGradientBoosting": ({}, {}),
    "SnapshotEnsemble": ({}, {}),
    "AdversarialTraining": ({"epsilon": EPSILON, "clip": (0, 1)}, {"epsilon": EPSILON}),
    "FastGeometric": ({"cycle": 2}, {"cycle": 2, "lr_1": LR, "lr_2": LR / 100}),
    "Stacking": ({"cv": 3}, None),
}


def with_skens(strategy, module, train, epochs, seed, members=MEMBERS):
    net = NeuralNetClassifier(
        module,
        criterion=torch.nn.CrossEntropyLoss,
        optimizer=torch.optim.Adam,
        lr=LR,
        max_epochs=epochs,
        batch_size=BATCH,
        iterator_train__shuffle=True,
        train_split=None,
    )
    cls = getattr(skens, f"{strategy}Classifier")
    return cls(net, members, random_state=seed, **STRATEGIES[strategy][0]).fit(*train)


def with_torchensemble(strategy, module, train, epochs, seed):
    torch.manual_seed(seed)
    cls = getattr(torchensemble, f"{strategy}Classifier")
    ensemble = cls(estimator=module, n_estimators=MEMBERS, cuda=False)
    ensemble.set_optimizer("Adam", lr=LR, fused=True)
    ensemble.fit(
        fast_loader(*train, BATCH), epochs=epochs, save_model=False, **STRATEGIES[strategy][1]
    )
    return ensemble


def accuracy_under_fgsm(modules, X, y):
    """Return the accuracy of a voting ensemble after one FGSM step against its loss."""

    def vote(x):
        return torch.stack([module.eval()(x).softmax(1) for module in modules]).mean(0)

    right = 0
    for x, labels in zip(torch.tensor(X).split(500), torch.tensor(y).split(500), strict=True):
        loss = torch.nn.functional.nll_loss(vote(x.requires_grad_()).clamp_min(1e-30).log(), labels)
        moved = (x + EPSILON * torch.autograd.grad(loss, x)[0].sign()).clamp(0, 1)
        right += int((vote(moved).argmax(1) == labels).sum())
    return right / len(y)


def cells(fit, test, seeds, attack):
    results, attacked = [], []
    for seed in range(seeds):
        model, _ = timed(lambda seed=seed: fit(seed))  # which also silences torchensemble
        is_skens = hasattr(model, "predict_proba")
        predict_proba = model.predict_proba if is_skens else model.predict
        results.append(quality(predict_proba(test[0]), test[1]))
        if attack:
            modules = [member.module_ if is_skens else member for member in model.estimators_]
            attacked.append(accuracy_under_fgsm(modules, *test))
    mean, spread = np.mean(results, axis=0), np.std(results, axis=0, ddof=1)
    found = [f"{mean[i]:.3f} ± {spread[i]:.3f}" for i in range(2)]
    return found, attack and f"{np.mean(attacked):.3f} ± {np.std(attacked, ddof=1):.3f}"


def compare(title, module, train, test, epochs, options):
    header(title, "skens: accuracy", "Log loss", "torchensemble: accuracy", "Log loss")
    single, _ = cells(
        lambda seed: with_skens("Voting", module, train, epochs, seed, 1),
        test,
        options.seeds,
        False,
    )
    row("one network", *single, "", "")
    under_attack = {}
    for name in options.strategies:
        attack, found = name in ("Voting", "AdversarialTraining"), []
        for fit in (with_skens, with_torchensemble)[: 1 + (STRATEGIES[name][1] is not None)]:
            scores, attacked = cells(
                lambda seed, fit=fit, name=name: fit(name, module, train, epochs, seed),
                test,
                options.seeds,
                attack,
            )
            found += scores
            if attack:
                under_attack.setdefault(name, []).append(attacked)
        row(name, *found, *[""] * (4 - len(found)))
    header(f"Accuracy under FGSM, ε = {EPSILON}", "skens", "torchensemble")
    for name, both in under_attack.items():
        row(name, *both)


def main():
    options = arguments(
        __doc__,
        fashion={"type": Path, "default": Path("/usr/share/datasets/fashion-mnist")},
        images={"type": int, "default": 6_000, "help": "training images to use, of 60,000"},
        only={"choices": ["letter", "fashion"]},
        seeds={"type": int, "default": 3},
        strategies={"nargs": "+", "default": list(STRATEGIES), "choices": list(STRATEGIES)},
    )
    describe_machine("torchensemble")
    if options.only != "fashion":
        # torchensemble's adversarial training needs inputs in [0, 1].
        train, test = ((X / 15, y) for X, y in load_letter(options.data))
        compare("Letter, 20 epochs", SmallNet, train, test, 20, options)
    if options.only != "letter":
        train, test = load_fashion(options.fashion)
        train = [part[: options.images] for part in train]
        compare("Fashion-MNIST, 5 epochs", LeNet, train, test, 5, options)


if __name__ == "__main__":
    main()
