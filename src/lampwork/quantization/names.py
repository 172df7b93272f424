"""`keep_float`: from patterns over the names of modules to the names of weights."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Iterable

from torch import Tensor, nn


def named_weights(model: nn.Module) -> list[tuple[str, Tensor]]:
    """A tied weight comes once for each of its names."""
    return [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]


def kept_float(model: nn.Module, keep_float: str | Iterable[str]) -> set[str]:
    """The weights of the modules that match, and of all inside those, under every name that they have."""
    patterns = [keep_float] if isinstance(keep_float, str) or not isinstance(keep_float, Iterable) else list(keep_float)
    modules, kept = dict(model.named_modules(remove_duplicate=False)), set[int]()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"keep_float takes the names of modules, not {pattern!r}")
        if not (matches := [name for name in modules if name == pattern or fnmatch.fnmatchcase(name, pattern)]):
            nearest = [f"*.{pattern}"] * any(name.endswith(f".{pattern}") for name in modules)
            nearest += difflib.get_close_matches(pattern, modules, n=1)
            hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
            raise ValueError(f"keep_float has {pattern!r}, which matches no module of {type(model).__name__}{hint}")
        kept.update(id(weight) for name in matches for _, weight in named_weights(modules[name]))
    return {name for name, weight in named_weights(model) if id(weight) in kept}
