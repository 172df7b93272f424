"""Lampwork's own backend: an FX graph becomes one C program."""

from lampwork.backends.native.compiler import compile_native, warm_up

__all__ = ["compile_native", "warm_up"]
