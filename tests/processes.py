"""New processes for tests, without the seconds that importing torch and scikit-learn takes.

They are forked from multiprocessing's fork server, which has imported the libraries once and has
run no test. So they know as little of the calling process as a new interpreter would.
"""

import contextlib
import faulthandler
import gc
import io
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import torch

# Neither CUDA nor the system libraries of macOS can be used after a fork.
START_METHOD = (
    "forkserver" if sys.platform == "linux" and not torch.cuda.is_available() else "spawn"
)
TIMEOUT_SECONDS = 600

if START_METHOD == "forkserver":
    # torch imports _dynamo when the first optimizer is made. Absent modules are skipped.
    multiprocessing.set_forkserver_preload(["skens", "torch._dynamo", "pytest", "distributed"])


def call(function, *args):
    """Return `function(*args)`, computed in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context(START_METHOD)) as pool:
        return pool.submit(_call, function, args).result()


def run_script(script, *args):
    """Run Python code in a new process, as `python -c` would, and return what it prints."""
    return call(_run_script, script, args)


def _call(function, args):
    gc.freeze()  # a collection would copy every page of the fork
    faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
    try:
        return function(*args)
    finally:
        faulthandler.cancel_dump_traceback_later()
        for worker in multiprocessing.active_children():  # joblib's, which would delay the exit
            worker.terminate()


def _run_script(script, args):
    sys.argv = ["-c", *map(str, args)]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(script, {"__name__": "__main__"})
    return printed.getvalue()
