"""Cuts a graph at some operators, and compiles each piece."""
