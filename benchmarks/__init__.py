"""The same work on aiokt and on its peers. Run `python -m benchmarks --help`."""
