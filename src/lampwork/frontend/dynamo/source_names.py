"""From Dynamo's names for sources to the user's. They are only ever compared and shown, never evaluated."""

from __future__ import annotations

import functools
import inspect
import re
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

# Left uncompiled, since a warm start imports this module and uses few of them.
_ARGUMENT = r"L\['args'\]\[(?P<position>\d+)\]|L\['kwargs'\]\['(?P<keyword>\w+)'\]"
_TARGET = r"L\['target'\](?:\.func|\.__func__)*"
_OWNER = rf"{_TARGET}\.__self__|L\['target'\]"
_CELL = r"\.__closure__\[(\d+)\]\.cell_contents"
_CLASS_MEMBER = r"^dict\(type\((.+)\)\.__mro__\[\d+\]\.__dict__\)\['(\w+)'\]"
_MODULE_MEMBER = r"\._(?:modules|parameters|buffers)\['([^']*)'\]"
_ARRAY = r"^___from_numpy\((.*)\)$"
_VARIABLE = r"(?P<scope>[LG])\['(?P<name>\w+)'\]"
_INTERNAL = r"^(?:__|[LG]\[|[\w.]+\()|\.__\w+__"
# A view's base, a float made into a tensor, a random draw, or a name with an address in it.
_FLEETING = r"\._base\b|___as_tensor|random_value_\d|__\w*\d{9}"
_RESUMED = r"torch_dynamo_resume_in_(.*)_at_(\d+)"


class Source(NamedTuple):
    name: str
    """As in the user's code: `self.lin.weight`."""
    torch_name: str
    """As under `torch.compile`: `L['self']._modules['lin']._parameters['weight']`."""


@dataclass(frozen=True)
class SourceNames:
    code: types.CodeType | None
    parameters: Sequence[str] | None = None
    """Given where the sources are those of a whole call, which start from its target, `args` and `kwargs`."""
    wrappers: int = 0
    """How many decorators lie between the target and `code`."""

    def source(self, dynamo_name: str) -> Source | None:
        """Returns None for a source that means nothing outside its trace."""
        if re.search(_FLEETING, dynamo_name):
            return None
        dynamo_name = re.sub(_ARRAY, r"\1", dynamo_name)
        torch_name = dynamo_name if self.parameters is None else self._in_users_frame(dynamo_name, self.parameters)
        name = re.sub(_MODULE_MEMBER, lambda member: step_to(member[1]), re.sub(_CLASS_MEMBER, r"\1.\2", torch_name))
        variable = re.match(_VARIABLE, name)
        if variable and not (variable["scope"] == "G" and self._is_local(variable["name"])):
            module = variable["name"].removeprefix("__import_")
            root = module if module == variable["name"] else module.replace("_dot_", ".")
            name = root + name[variable.end() :]
        return Source(name, torch_name)

    def is_argument(self, name: str) -> bool:
        """Whether a source, as the user writes it, starts from an argument of a whole call."""
        root = re.split(r"[.\[]", name, maxsplit=1)[0]
        return self.parameters is not None and root != "self" and root in (*self.parameters, *self._signature[0])

    def _in_users_frame(self, name: str, parameters: Sequence[str]) -> str:
        if self.code and (cell := self._own_cell.match(name)) and int(cell.groups()[-1]) < len(self.code.co_freevars):
            return f"L['{self.code.co_freevars[int(cell.groups()[-1])]}']{name[cell.end() :]}"
        names, rest, keywords = self._signature

        def bound(argument: re.Match[str]) -> str:
            if keyword := argument["keyword"]:
                is_named = keywords is None or keyword in (*parameters, *names)
                return f"L['{keyword}']" if is_named else f"L['{keywords}']['{keyword}']"
            beyond = int(argument["position"]) - len(parameters)
            return f"L['{parameters[beyond]}']" if beyond < 0 else f"L['{rest or 'args'}'][{beyond}]"

        return re.sub(_OWNER, "L['self']", re.sub(_ARGUMENT, bound, name))

    def _is_local(self, name: str) -> bool:
        return bool(self.code and name in (*self.code.co_varnames, *self.code.co_cellvars, *self.code.co_freevars))

    @functools.cached_property
    def _own_cell(self) -> re.Pattern[str]:
        forward = r"dict\(type\(L\['target'\](?:\.__self__)?\)\.__mro__\[\d+\]\.__dict__\)\['forward'\]"
        return re.compile(f"(?:{_TARGET}|{forward}){_CELL * (self.wrappers + 1)}")

    @functools.cached_property
    def _signature(self) -> tuple[tuple[str, ...], str | None, str | None]:
        """The names of all the parameters, then of `*args` and of `**kwargs`."""
        named, rest, keywords = inspect.getargs(self.code) if self.code else ([], "args", None)
        return (*named, *filter(None, (rest, keywords))), rest, keywords


def count_wrappers(function: Any) -> int:
    while isinstance(function, functools.partial):
        function = function.func
    wrappers: list[Any] = []
    inspect.unwrap(function, stop=wrappers.append)
    return len(wrappers)


def step_to(member: str) -> str:
    """How the user reaches a module's member: `.weight`, `[0]` or `['a-b']`."""
    return f".{member}" if member.isidentifier() else f"[{member}]" if member.isdecimal() else f"['{member}']"


def is_internal(name: str) -> bool:
    """Whether the user's code has no such name, as for a value that was on Python's stack at a graph break."""
    return bool(re.search(_INTERNAL, name))


def function_name(code: types.CodeType) -> str:
    return re.sub(_RESUMED, r"\1 resumed at \2", code.co_name)
