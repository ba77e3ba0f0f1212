"""The benchmarks. Run them from the root of the repository: `python -m benchmarks --help`."""
