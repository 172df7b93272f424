"""Derives a graph's backward pass from torch's own autograd."""
