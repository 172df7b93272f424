"""The bytecode that Dynamo wrote for a frame, as JSON and back.

It calls the graph, does what broke it, and calls a function that resumes after that. It finds those two, and some
modules, among the frame's globals.
"""

from __future__ import annotations

import base64
import builtins
import functools
import importlib
import itertools
import marshal
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.utils import CleanupHook, CleanupManager

from lampwork.support import importable
from lampwork.support.pytorch.literals import Inexpressible

_serial = itertools.count()
_MARSHALLED = (types.NoneType, bool, int, float, str, bytes, types.EllipsisType)


def to_json(code: types.CodeType, output: OutputGraph) -> dict[str, Any]:
    """Raises `Inexpressible` if it holds or needs an object of this process."""
    installed = {name: output.global_scope[name] for name in code.co_names if name in output.installed_globals}
    return {
        "code": _dump(code),
        "modules": dict(output.import_sources),
        "globals": {name: _describe(name, value, output) for name, value in installed.items()},
    }


def install(data: dict[str, Any], scope: dict[str, Any], graph: Callable[..., Any] | None) -> types.CodeType:
    """Its globals get new names, since this process may have used the old."""
    scope.update((alias, importlib.import_module(name)) for alias, name in data["modules"].items())
    names = {name: f"{name}_loaded_{next(_serial)}" for name in data["globals"]}
    code = _load(data["code"])
    code = code.replace(co_names=tuple(names.get(name, name) for name in code.co_names))
    values = {names[name]: _make(kind, part, scope, graph) for name, (kind, part) in data["globals"].items()}
    CleanupManager.instance[code] = [CleanupHook.create(scope, *each) for each in values.items()]
    return code


def _describe(name: str, value: Any, output: OutputGraph) -> tuple[str, Any]:
    if name.startswith("__compiled_fn"):
        return "graph", None
    if value is vars(builtins):
        return "builtins", None
    if not name.startswith("__resume_at"):
        return "object", importable.describe(value)
    # For a function with a closure, Dynamo keeps its code, or else a function that takes the cells.
    cells = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
    code = next((one for one in (value, *cells) if type(one) is types.CodeType), None) or value.__code__
    if not output.installed_globals.isdisjoint(code.co_names):
        raise Inexpressible("the code after its break uses an object of Dynamo's")
    return "code" if code is value else "factory" if cells else "function", _dump(code)


def _make(kind: str, part: Any, scope: dict[str, Any], graph: Callable[..., Any] | None) -> Any:
    match kind:
        case "graph":
            return torch.compiler.disable(graph)
        case "builtins":
            return vars(builtins)
        case "object":
            return importable.find(part)
        case "factory":
            code = _load(part)
            return functools.partial(types.FunctionType, code, scope, None, None)
    return _load(part) if kind == "code" else types.FunctionType(_load(part), scope)


def _dump(code: types.CodeType) -> dict[str, Any]:
    """Dynamo makes constants of objects that `marshal` does not take, such as dtypes."""
    apart = {
        str(n): {"code": _dump(one)} if type(one) is types.CodeType else importable.describe(one)
        for n, one in enumerate(code.co_consts)
        if type(one) not in _MARSHALLED
    }
    bare = code.replace(co_consts=tuple(None if str(n) in apart else one for n, one in enumerate(code.co_consts)))
    return {"marshalled": base64.b64encode(marshal.dumps(bare)).decode(), "constants": apart}


def _load(data: dict[str, Any]) -> types.CodeType:
    code: types.CodeType = marshal.loads(base64.b64decode(data["marshalled"]))
    constants = list(code.co_consts)
    for n, one in data["constants"].items():
        constants[int(n)] = _load(one["code"]) if isinstance(one, dict) else importable.find(one)
    return code.replace(co_consts=tuple(constants))
