"""Measurements. `compare` is `make bench`, and `models` is `make models`."""
