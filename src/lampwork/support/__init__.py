"""What every other package may use: options, errors, counters and small helpers. Only `pytorch/` imports torch."""
