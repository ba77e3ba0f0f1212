"""Run the GPU tests and the benchmarks of training, prediction and growth, within ten minutes.

A part that fails or runs out of time doesn't stop the others. `./run gpu` calls this.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from importlib.util import find_spec
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
WHEELS = ROOT / ".wheels"
# These files hold all tests that need a GPU. Others import packages that the machine may lack.
PYTEST = [
    *("-m", "pytest", "-p", "xdist.plugin", "-n", str(min(8, os.cpu_count())), "-v", "--tb=short"),
    *("-k", "gpu or cuda", "tests/gpu", "tests/combine/test_combiners.py"),
    *("tests/ensemble/test_contract.py", "tests/ensemble/test_pipeline.py"),
    "tests/io/test_round_trip.py",
]
PYTEST_ENV = {"OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
SECONDS = {"tests": 170, "training": 280, "prediction": 50, "scaling": 50}


def environment(site):
    """The parts' environment. What this Python lacks is installed into the folder `site`."""
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site]
    if wheels := sorted(WHEELS.glob("*.whl")):
        subprocess.run([*install, "--no-index", "--no-compile", *wheels], check=True)
    elif not find_spec("torchensemble"):
        subprocess.run([*install, "--retries", "0", "torchensemble"], check=False)
    paths = filter(None, [str(ROOT), site, os.environ.get("PYTHONPATH")])
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    imports = [sys.executable, "-c", "import skens, torchensemble, xdist"]
    errors = subprocess.run(imports, env=env, capture_output=True, text=True).stderr
    if (last := errors.strip().rpartition("\n")[2]).startswith(("ModuleNotFound", "ImportError")):
        sys.exit(
            f"{last}, in {sys.executable}. Run `pip install '.[test]'` with it. Or, if it has no "
            "network, run `./run wheels` on a machine that has, and copy .wheels here."
        )
    return env


def run_part(arguments, env, seconds, log):
    """Run Python, copy its output to `log` and the terminal, and return how it ended."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command, start = [sys.executable, *arguments], time.monotonic()
    with subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True, **options) as process:
        timer = threading.Timer(seconds, os.killpg, (process.pid, signal.SIGKILL))  # with workers
        timer.start()
        try:
            with log.open("w", encoding="utf-8") as file:
                for line in process.stdout:
                    print(line, end="", flush=True)
                    file.write(line)
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)
            raise
        finally:
            timer.cancel()
    elapsed = time.monotonic() - start
    if process.returncode and elapsed >= seconds:
        return f"FAILED to end within {seconds} s"
    return f"{'FAILED' if process.returncode else 'passed'} in {elapsed:.0f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the logs and results")
    folder = parser.parse_args().folder.resolve()
    if not torch.cuda.is_available():
        sys.exit(
            f"No GPU: torch {torch.__version__} sees none. Nothing was tested or timed. Install a "
            "CUDA build of torch that suits the driver."
        )
    folder.mkdir(parents=True, exist_ok=True)
    outcomes = {}
    with tempfile.TemporaryDirectory() as site:
        env = environment(site)
        for name, seconds in SECONDS.items():
            results = folder / f"{name}.json"
            results.unlink(missing_ok=True)  # or a failed part would leave an earlier run's
            arguments = ["-m", "benchmarks", "--device", "cuda", "--only", name, "--save", results]
            part = (PYTEST, env | PYTEST_ENV) if name == "tests" else (arguments, env)
            outcomes[name] = run_part(*part, seconds, folder / f"{name}.log")
    print(f"\nOn one {torch.cuda.get_device_name()}:")
    for name, outcome in outcomes.items():
        print(f"  {name}: {outcome}")
    print(f"To publish the figures: python -m benchmarks --load {folder}/*.json --write")
    sys.exit(any(outcome.startswith("FAILED") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
