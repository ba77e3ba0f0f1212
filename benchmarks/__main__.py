"""Benchmark the speed of skens. No file is written without --save or --write."""

import importlib
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.common import Settings, machine, settings_parser

PAGE = Path(__file__).parents[1] / "doc" / "performance.md"


def command(module, settings):
    """Return the command that reproduces a benchmark, with DIR in place of local paths."""
    options = {
        "--quick": settings.quick,
        "--data DIR": settings.data,
        "--fashion DIR": settings.fashion and module in ("training", "loading"),
        f"--device {settings.device}": settings.device != "cpu",
    }
    return " ".join(["python -m benchmarks --only", module, *filter(options.get, options)])


def run(module, settings):
    tables = importlib.import_module(f"benchmarks.{module}").measure(settings)
    return {
        "module": module,
        "device": torch.device(settings.device).type,
        "command": command(module, settings),
        "machine": machine(settings.device),
        "tables": [table._asdict() for table in tables],
    }


def main():
    parser = settings_parser(__doc__)
    parser.prog = "python -m benchmarks"
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--only", nargs="+", choices=report.MODULES, help="run only these benchmarks"
    )
    source.add_argument("--load", nargs="+", type=Path, help="read saved results instead")
    parser.add_argument("--save", type=Path, help="save the results to this JSON file")
    parser.add_argument("--write", action="store_true", help=f"write them into doc/{PAGE.name}")
    options = parser.parse_args()
    settings = Settings(*(getattr(options, field) for field in Settings._fields))
    if options.load and settings != Settings():
        parser.error(
            "--load measures nothing, so leave out --data, --fashion, --quick and --device"
        )

    if options.load:
        new_results = (result for path in options.load for result in report.load(path))
    else:
        new_results = (run(module, settings) for module in options.only or report.MODULES)
    results = []
    for result in new_results:
        results = report.merged(results, [result])
        print(f"## {result['module'].capitalize()}\n\n{report.section(result)}", flush=True)
        if options.save:  # after each module, so that an interrupted run keeps its results
            report.save(results, options.save)
    if options.write:
        report.publish(results, PAGE)


if __name__ == "__main__":
    main()
