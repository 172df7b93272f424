"""Measurements. `make bench WHAT=name` runs one of them, and `page` writes `docs/benchmarks.md`."""
