"""Lampwork's own backend: an FX graph becomes one C program. Running one needs none of what `compiler.py` imports."""
