"""From a PyTorch program to a list of ATen calls."""
