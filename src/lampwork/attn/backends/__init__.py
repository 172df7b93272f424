"""The implementations of attention. Each file has one `Backend`."""
