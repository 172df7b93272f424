"""`compile`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch
from torch import nn

from lampwork.dispatch.dispatcher import DISPATCHER, Dispatcher, Request
from lampwork.dispatch.modules import compile_class, compile_module
from lampwork.quantization.recipe import with_recipe
from lampwork.support import config
from lampwork.support.calls import Arguments
from lampwork.support.pytorch.state import opaque_to_dynamo

_Target = TypeVar("_Target", bound=Callable[..., Any])
_Dynamic = bool | Mapping[str, int | Sequence[int]] | None
_ABSENT: Any = object()


@overload
def compile(
    target: _Target, *, fullgraph: bool = False, dynamic: _Dynamic = None, inplace: bool = False, **options: Any
) -> _Target: ...


@overload
def compile(
    *, fullgraph: bool = False, dynamic: _Dynamic = None, inplace: bool = False, **options: Any
) -> Callable[[_Target], _Target]: ...


def compile(
    target: Any = _ABSENT,
    *,
    fullgraph: bool = False,
    dynamic: _Dynamic = None,
    inplace: bool = False,
    calibration: Iterable[Arguments] | None = None,
    keep_float: str | Iterable[str] = (),
    **options: Any,
) -> Any:
    """Compiles a function, a bound method, a module or a module class, when it is first called. Also a decorator.

    fullgraph: raise `UnsupportedError` rather than break the graph.
    dynamic: which sizes may vary without a recompile. None starts with none and adds those that change, True means
        all, False none, and `{"x": 0, "mask": (0, -1)}` names arguments and their dimensions.
    inplace: compile this module or class itself. Otherwise it stays eager, and shares its state with the result.
    calibration, keep_float: as for `quantize`, with the option of that name. The model keeps its floats.
    options: see `docs/options.md`.
    """
    request = make_request(fullgraph, dynamic, inplace, **options)

    def apply(target: Any) -> Any:
        settled = with_recipe(request.options, target, calibration, keep_float)
        return _compile(target, dataclasses.replace(request, options=settled), inplace)

    return apply if target is _ABSENT else apply(target)


def make_request(fullgraph: bool = False, dynamic: _Dynamic = None, inplace: bool = False, **options: Any) -> Request:
    for name, flag in (("fullgraph", fullgraph), ("inplace", inplace)):
        if not isinstance(flag, bool):
            raise ValueError(f"{name} must be True or False, not {flag!r}")
    return Request(fullgraph, dynamic, config.resolve(**options))


def _compile(target: Any, request: Request, inplace: bool) -> Any:
    if isinstance(target, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise TypeError("TorchScript cannot be compiled; pass the module or function that it was made from")
    if isinstance(target, nn.Module):
        return compile_module(target, request, inplace=inplace)
    if isinstance(target, type) and issubclass(target, nn.Module):
        return compile_class(target, request, inplace=inplace)
    if isinstance(target, type) or not callable(target):
        raise TypeError(f"compile takes a function, a bound method, a module or a module class, not {target!r}")
    if any(is_kind(target) for is_kind in _SUSPENDING):
        raise TypeError(f"{target!r} is a generator or coroutine, which cannot be compiled; compile what it calls")
    if inplace:
        raise ValueError("inplace=True is for a module or a module class; a function cannot be changed in place")
    return _compile_function(target, request)


_SUSPENDING = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)


def _compile_function(function: Callable[..., Any], request: Request) -> Callable[..., Any]:
    dispatcher = Dispatcher(function, getattr(function, "__name__", type(function).__name__), request)
    dispatch = dispatcher.dispatch

    @opaque_to_dynamo
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return dispatch(function, args, kwargs)

    # A callable object's attributes are its state, and a copy of them would go stale.
    functools.update_wrapper(compiled, function, updated=("__dict__",) if inspect.isfunction(function) else ())
    setattr(compiled, DISPATCHER, dispatcher)
    return compiled
