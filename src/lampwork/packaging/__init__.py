"""One-file packages. `exporter.py` writes one, and `loaded.py` runs one, with nothing of torch unless it needs it."""
