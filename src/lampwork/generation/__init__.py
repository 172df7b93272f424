"""Generates text. Only `building/` needs torch and transformers, and all else runs from a package."""
