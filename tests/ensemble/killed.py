"""Fits that are killed at random moments. Each attempt is a fork, to save the imports."""

import os
import pickle
import random
import signal
import time
import traceback

import torch
from sklearn.base import clone


def fit_until_done(ensemble, X, y, folder):
    """The fitted ensemble, and the number of kills that it took."""
    result, checkpoints = folder / "fitted.pkl", folder / "checkpoints"
    checkpoints.mkdir(parents=True)
    rng = random.Random(folder.name)
    for kills in range(1000):
        if not (child := os.fork()):
            try:
                fitted = clone(ensemble).set_params(checkpoint_dir=checkpoints).fit(X, y)
                result.write_bytes(pickle.dumps(fitted))
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        # Some files must be written first, or a busy machine would never get anywhere.
        writes, last, deadline = rng.randint(1, 3 + 4 * kills), newest(checkpoints), None
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            if (now := newest(checkpoints)) != last:
                writes, last = writes - 1, now
            if writes <= 0 and deadline is None:
                deadline = time.monotonic() + rng.uniform(0, 0.02)
            if deadline is not None and time.monotonic() > deadline:
                os.kill(child, signal.SIGKILL)
            time.sleep(0.004)
        if (code := os.waitstatus_to_exitcode(ended[1])) != -signal.SIGKILL:
            assert code == 0
            return pickle.loads(result.read_bytes()), kills
    raise AssertionError("the fit never ended")


def newest(folder):
    return max((path.stat().st_mtime_ns for path in folder.glob("*member*.checkpoint")), default=0)


def undisturbed_and_resumed(cases, folder):
    """For each case the ensemble fitted in one go, the one that was killed, and the kill count."""
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    return [
        (clone(ensemble).fit(X, y), *fit_until_done(ensemble, X, y, folder / name))
        for name, (ensemble, X, y) in cases.items()
    ]
