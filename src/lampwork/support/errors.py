"""The exceptions that Lampwork raises."""

UNEQUAL_KEYS_AND_VALUES = "attention needs as many values as keys"
"""A program's message where eager has no check, and reads out of bounds."""


class LampworkError(Exception):
    """The base of every error that is Lampwork's own."""


class UnsupportedError(LampworkError):
    """The code cannot be compiled in the way that was asked for."""


class RecompileError(LampworkError):
    """A call needs a new graph, and none is allowed."""


class ToolchainError(LampworkError):
    """There is no C compiler, or it failed."""


class PackageError(LampworkError):
    """A model cannot be packaged, or a package cannot be loaded."""


class FakeKernelError(LampworkError):
    """A custom operator returned something other than its fake kernel said."""


class OffloadError(LampworkError):
    """A weight file is missing, has changed, or does not fit the model."""


class PerformanceWarning(UserWarning):
    """The answer is right, but slower than it could be."""
