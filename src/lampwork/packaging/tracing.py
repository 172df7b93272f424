"""From what `export` is given to an `ExportedProgram`, and the names of its arguments."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from lampwork.frontend.export import flattening
from lampwork.frontend.export.size_limits import COMPARISONS, noting_comparisons
from lampwork.frontend.export.speedups import trimmed
from lampwork.frontend.export.substitutes import substituting
from lampwork.support.errors import PackageError
from lampwork.support.pytorch import pytrees

_OWNER = "lampwork_owner"


class ExportTrace(NamedTuple):
    program: ExportedProgram
    positional: list[str]
    """The parameters that can be given by position."""
    defaults: dict[str, Any]
    """The default values of the parameters, where they are constants."""


def weight_name(name: str) -> str:
    """A weight's name in the user's module."""
    return name.removeprefix(f"{_OWNER}.")


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        if isinstance(owner := getattr(function, "__self__", None), nn.Module):
            self.add_module(_OWNER, owner)
        self.forward = function if _parameters(function) else lambda *args, **kwargs: function(*args, **kwargs)


def trace(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any) -> ExportTrace:
    if isinstance(model, ExportedProgram):
        signature = model.module_call_graph[0].signature
        flattening.require_tensors_in(model)
        return ExportTrace(model, _padded(signature and signature.forward_arg_names, _positional_count(model)), {})

    module = model if isinstance(model, nn.Module) else _Function(model)
    seen: set[int] = set()

    def apart(x: Any) -> Any:
        """Given one tensor twice, torch would export a model that reads only one of the two inputs."""
        is_repeated = isinstance(x, Tensor) and id(x) in seen
        seen.add(id(x))
        return x.clone() if is_repeated else x

    args, kwargs = pytrees.map_leaves(apart, (tuple(args), dict(kwargs)))

    parameters = _parameters(module.forward)
    positional = [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    dynamic_shapes = _with_own_shapes(
        dynamic_shapes, dict(zip(positional, args, strict=False)) | dict(kwargs), len(args) + len(kwargs)
    )

    @torch.no_grad()
    def export() -> ExportedProgram:
        with trimmed(), noting_comparisons() as comparisons, substituting(module), _without_a_cache(module):
            program = torch.export.export(module, tuple(args), kwargs, dynamic_shapes=dynamic_shapes)
        program.graph_module.meta[COMPARISONS] = comparisons
        return program

    try:
        program = export()
    except Exception as error:
        if re.search(r"Found <class '[\w.]*Cache'> in output", str(error)):
            raise PackageError(
                "the model returns a key-value cache, which a package cannot; pass use_cache=False"
            ) from None
        try:  # it may have been a fake kernel's complaint about a None, which names neither operator nor argument
            with flattening.RefusingNone():
                export()
        except PackageError:
            raise
        except Exception:
            pass
        raise
    flattening.require_tensors_in(program)
    defaults = {one.name: one.default for one in parameters if type(one.default) in (bool, int, float, str, type(None))}
    return ExportTrace(program, _padded(positional, len(args)), defaults)


def _with_own_shapes(shapes: Any, named: Mapping[str, Any], count: int) -> Any:
    """An argument such as a `Varlen` says itself which of its sizes vary."""
    own = {name: one.export_shapes() for name, one in named.items() if hasattr(type(one), "export_shapes")}
    if not own or len(named) != count:
        return shapes
    if shapes is None:
        shapes = {name: pytrees.map_leaves(lambda _: None, one) for name, one in named.items() if name not in own}
    elif isinstance(shapes, tuple | list) and len(shapes) == count:
        shapes = dict(zip(named, shapes, strict=True))
    return {name: shapes.get(name) or own.get(name) for name in named} if isinstance(shapes, dict) else shapes


@contextlib.contextmanager
def _without_a_cache(module: nn.Module) -> Iterator[None]:
    """A transformers model returns its cache by default. That is an object, and a package returns only tensors."""
    configs = {id(config): config for one in module.modules() if (config := vars(one).get("config")) is not None}
    with contextlib.ExitStack() as stack:
        for config in configs.values():
            if getattr(config, "use_cache", None) is True:
                stack.callback(setattr, config, "use_cache", True)
                config.use_cache = False
        yield


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # many built-in functions have none
        return []


def _positional_count(program: ExportedProgram) -> int:
    assert program.call_spec.in_spec is not None
    return int(program.call_spec.in_spec.child(0).num_children)


def _padded(names: Sequence[str] | None, count: int) -> list[str]:
    names = list(names or ())
    return names + [f"args[{number}]" for number in range(count - len(names))]
