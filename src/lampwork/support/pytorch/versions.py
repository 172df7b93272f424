"""The versions of torch that the tests pass on. `pyproject.toml` and the Makefile name the same."""

from __future__ import annotations

import warnings

TESTED = ("2.11", "2.12", "2.13", "2.14")


class UntestedTorchWarning(UserWarning):
    """Lampwork leans on private parts of torch, which change from one release to the next."""


def refusal_to(version: str) -> str | None:
    if ".".join(version.split(".")[:2]) in TESTED:
        return None
    return (
        f"Lampwork is tested with torch {TESTED[0]} to {TESTED[-1]}, and this is {version}, where compiling may fail; "
        f"install a tested one with `pip install 'torch=={TESTED[-1]}.*'`"
    )


def warn_if_untested(version: str) -> None:
    if refusal := refusal_to(version):
        warnings.warn(refusal, UntestedTorchWarning, stacklevel=1)
