"""A graph cut at some operators, and replayed. `compiler.py` reads from top to bottom."""
