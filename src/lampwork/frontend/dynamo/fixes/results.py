"""Dynamo takes a symbolic integer from a user's operator, but refuses the plain one that static sizes give."""

from __future__ import annotations

import contextlib
from typing import Any

from torch._dynamo.utils import set_example_value
from torch._dynamo.variables import ConstantVariable, builder

from lampwork.support.pytorch import aten
from lampwork.support.pytorch.patches import patched


def taking_plain_integers() -> contextlib.AbstractContextManager[None]:
    """The fake kernel's word is taken, as Dynamo takes it for a float, or for an integer in a tuple."""
    original = builder.handle_traced_output

    def handle(example_value: Any, tx: Any, proxy: Any, options: Any, *args: Any, **keywords: Any) -> Any:
        namespace = aten.name_of_target(proxy.node.target).partition("::")[0] if isinstance(example_value, int) else ""
        if namespace in ("", "aten", "prim", "prims"):
            return original(example_value, tx, proxy, options, *args, **keywords)
        set_example_value(proxy.node, example_value)
        return ConstantVariable.create(example_value, **options)

    return patched(builder, handle_traced_output=handle)
