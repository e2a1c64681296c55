"""Timings of jaxem beside its installed peers: `python -m benchmarks --help`."""
