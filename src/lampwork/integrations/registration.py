"""Which adapter goes with which library. `import lampwork` runs this, so it imports none of them until asked."""

from __future__ import annotations

import functools
import importlib
from typing import Any, NamedTuple

from lampwork.integrations.post_import import when_imported

NAME = "lampwork"


class _Adapter(NamedTuple):
    registry: str
    """The library's module that holds its attention functions."""
    module: str


_ADAPTERS = {
    "transformers": _Adapter("transformers.modeling_utils", "lampwork.integrations.transformers_attention"),
    "diffusers": _Adapter("diffusers.models.attention_dispatch", "lampwork.integrations.diffusers_backend"),
}


def register_attention(*libraries: str) -> None:
    """Imports "transformers", "diffusers", or by default whichever are installed, and adds Lampwork's attention.

    Importing Lampwork arranges the same, but only logs a failure, which this raises. A second call changes nothing.
    """
    from importlib.util import find_spec

    if unknown := [library for library in libraries if library not in _ADAPTERS]:
        raise ValueError(f"there is no attention adapter for {unknown[0]!r}, only for {' and '.join(_ADAPTERS)}")
    for library in libraries or filter(find_spec, _ADAPTERS):
        importlib.import_module(_ADAPTERS[library].module).register()


def register_on_import() -> None:
    """An adapter registers itself as the last step of its import, so the hook only has to import it.

    The hook cannot call into the adapter, which is only half imported when it is the one that imports the library.
    """
    for adapter in _ADAPTERS.values():
        when_imported(adapter.registry, functools.partial(importlib.import_module, adapter.module))


def diffusers_processor() -> Any:
    """What `set_attn_processor` takes, for the diffusers models that use `AttnProcessor2_0`, such as UNets."""
    return importlib.import_module("lampwork.integrations.diffusers_processor").LampworkAttnProcessor()
