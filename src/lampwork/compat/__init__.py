"""The only package that imports torch's private modules, or knows torch's version."""
