"""Keeps the writes to attributes that follow a `cond`, a loop or a scan.

After tracing such a body, Dynamo replaces its record of side effects by an earlier copy. Objects that it has met
already go on writing to the old record, and those writes are lost.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch._dynamo.output_graph import OutputGraph

_NAME = "side_effects"


class _AssignedInPlace:
    """It has no `__get__`, so reads go straight to the instance."""

    def __set__(self, output: Any, record: Any) -> None:
        vars(vars(output).setdefault(_NAME, record)).update(vars(record))


@contextlib.contextmanager
def one_record_of_effects() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if _NAME not in vars(OutputGraph):
            setattr(OutputGraph, _NAME, _AssignedInPlace())
            stack.callback(delattr, OutputGraph, _NAME)
        yield
