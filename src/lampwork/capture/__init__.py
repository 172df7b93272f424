"""From a call of a Python function to an FX graph and an entry."""
