"""Writes a plan as C."""
