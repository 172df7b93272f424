"""Generates C for CPUs. `target.py` has what the compiler asks of it."""
