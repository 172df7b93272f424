"""What to change, for each cause of a graph break or a recompile. The first pattern that a reason matches decides."""

from __future__ import annotations

import dataclasses
import re

from lampwork.frontend.dynamo.records import Cause

_FOR_BREAKS = {
    r"data.dependent|guard on": (
        "Choose with torch.where or torch.cond rather than in Python, or state what holds with torch._check."
    ),
    r"\bprint\b|logg(er|ing)|warn": "Move it out of the call, or under `if not torch.compiler.is_compiling()`.",
    r"recurrent layer": "Call it under torch.no_grad(), or pass fullgraph=True, which unrolls it for each length.",
    r"graph_break|compiler\.disable": "The code asks for this break; remove that call or decorator.",
    r"numpy|tolist": "Keep the values in tensors until the compiled call has returned.",
    r"backward|autograd": "Call backward outside the compiled function; it is compiled all the same.",
    r"": "Move this out of the compiled call, or wrap it in a custom operator (torch.library.custom_op).",
}
_FOR_RECOMPILES = {
    r"(shape|size|strides?) of|\.size\(|size mismatch|no longer holds": (
        "Name the size in `dynamic`, or set `job_id` so that later runs start with it dynamic. "
        "A branch on a size has a graph for each side, and `.contiguous()` evens out strides."
    ),
    r"grad|inference|autocast|training": "Make every call in the same mode, or warm each mode up before it is needed.",
    r"dtype|device|rank|layout": "Convert the input before the call, so that every call brings the same kind.",
    r"hook": "Add hooks before the first call.",
    r"same (tensor|object)": "Pass either one tensor twice, or two, in every call; `.clone()` parts them.",
    r"changed from -?\d": "Pass the number in a tensor, or name it in `dynamic_sources`.",
    r"(length|keys) of|arguments": "Give the collection the same members in every call, or stack its tensors.",
    r"": "Set it once before the first call, or pass what varies as a tensor.",
}


_FOR_EAGER_CODE = {
    r"sparse|nested": "Make the tensor dense before the call.",
    r"torch\.func|functorch": "Apply the transform inside the compiled call, to code that compiles without it.",
    r"in place|other memory|resizes": "Make a new tensor rather than change the shape of one.",
    r"runs in torch": "Nothing needs changing unless that part is slow; if so, write it with other operators.",
    r"": "It follows from a graph break; see the remedy for that.",
}
_IN_A_LIBRARY = "It is in {}'s code. Compile the submodules on either side of it, each with inplace=True."


def for_eager_code(cause: Cause) -> Cause:
    return cause if cause.remedy else _with_remedy(cause, _FOR_EAGER_CODE)


def for_break(cause: Cause) -> Cause:
    """The user cannot edit a library, so no remedy there asks for that."""
    library = re.search(r"-packages[/\\](\w+)", cause.line)
    if library and "recurrent layer" not in cause.reason:
        return dataclasses.replace(cause, remedy=_IN_A_LIBRARY.format(library[1]))
    return _with_remedy(cause, _FOR_BREAKS)


def for_recompile(cause: Cause) -> Cause:
    return _with_remedy(cause, _FOR_RECOMPILES)


def _with_remedy(cause: Cause, table: dict[str, str]) -> Cause:
    remedy = next(remedy for pattern, remedy in table.items() if re.search(pattern, cause.reason, re.IGNORECASE))
    return dataclasses.replace(cause, remedy=remedy)
