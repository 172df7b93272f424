"""Writes kernels as Triton source."""
