"""Expands an FX graph to ATen calls, by running it on fake tensors."""
