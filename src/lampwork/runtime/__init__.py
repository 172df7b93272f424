"""Runs compiled programs. `c/` has the thread pool, the package loader and the public header."""
