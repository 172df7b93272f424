"""Loads and runs compiled programs. Nothing here needs torch."""
