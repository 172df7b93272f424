"""Backends turn an FX graph into something that runs it. `choice.py` picks the one that the options ask for."""
