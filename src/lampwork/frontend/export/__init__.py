"""Takes a graph from `torch.export`."""
