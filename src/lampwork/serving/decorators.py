"""`support_compile` and `ignore_compile`. Each changes a class in place, and each instance has graphs of its own."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch
from torch import nn

from lampwork.dispatch.api import make_request
from lampwork.dispatch.dispatcher import DISPATCHER, Dispatcher, Request
from lampwork.dispatch.signature import Signature
from lampwork.support import config
from lampwork.support.pytorch.state import opaque_to_dynamo

_Class = TypeVar("_Class", bound=type[nn.Module])
_ABSENT: Any = object()

_SUPPORT = "_lampwork_support"
"""The class attribute that holds its `_Support`, or None. Inheritance then finds the nearest decorator."""
_UNDECIDED = "_lampwork_options"
"""The attribute that holds an instance's options, from its construction until `enable_if` has been asked."""
_IS_OURS = "_lampwork_wrapper"

_TENSOR_AS_TEXT = re.compile(r"(None \| |(\w+\.)?Optional\[)?(\w+\.)?\w*Tensor( \| None|\])?")


@dataclasses.dataclass(frozen=True)
class _Support:
    dynamic: Any
    fullgraph: bool
    enable_if: Callable[[Any], object] | None
    options: Mapping[str, Any]


@overload
def support_compile(cls: _Class, /) -> _Class: ...


@overload
def support_compile(
    *,
    dynamic: bool | Mapping[str, int | Sequence[int]] | None = None,
    enable_if: Callable[[Any], object] | None = None,
    fullgraph: bool = False,
    **options: Any,
) -> Callable[[_Class], _Class]: ...


def support_compile(
    cls: Any = _ABSENT, /, *, dynamic: Any = None, enable_if: Any = None, fullgraph: bool = False, **options: Any
) -> Any:
    """Makes the instances of a module class, and of its subclasses, compile when they are called.

    dynamic: as for `compile`. By default, dimension 0 of each argument of `forward` that is annotated as a tensor.
    enable_if: asked of each instance once it is constructed. If the answer is false, that one stays eager.
    options: see `docs/options.md`. The others are taken when an instance is constructed.
    """
    make_request(fullgraph, **options)
    if not (enable_if is None or callable(enable_if)):
        raise TypeError(f"enable_if must be a function of the module, not {enable_if!r}")

    def decorate(kind: _Class) -> _Class:
        _require_module_class("support_compile", kind)
        Signature.of(types.MethodType(kind.forward, kind)).parse_dynamic(dynamic)
        setattr(kind, _SUPPORT, _Support(dynamic, fullgraph, enable_if, options))
        if not hasattr(kind.__call__, _IS_OURS):
            kind.__call__ = _dispatching(kind.__call__)  # type: ignore[method-assign]
            _watch_subclasses(kind)
        _watch_construction(kind)
        return kind

    return decorate if cls is _ABSENT else decorate(cls)


def ignore_compile(cls: _Class) -> _Class:
    """Keeps a class, and its subclasses, from an ancestor's `support_compile`."""
    _require_module_class("ignore_compile", cls)
    setattr(cls, _SUPPORT, None)
    return cls


def _require_module_class(decorator: str, kind: Any) -> None:
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise TypeError(f"{decorator} decorates a subclass of torch.nn.Module, not {kind!r}")


def _dispatching(eager_call: Any) -> Callable[..., Any]:
    @opaque_to_dynamo
    def compiled_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return eager_call(module, *args, **kwargs)
        state = vars(module)
        if _UNDECIDED in state:  # its constructor was replaced after the class was made, as a dataclass's is
            _decide(module)
        if (dispatcher := state.get(DISPATCHER)) is None:
            return eager_call(module, *args, **kwargs)
        return dispatcher.dispatch(eager_call.__get__(module), args, kwargs)

    setattr(compiled_call, _IS_OURS, True)
    return compiled_call


def _watch_subclasses(kind: type[nn.Module]) -> None:
    """`enable_if` must wait for the outermost constructor, which may be that of a class that nobody decorates."""
    own = vars(kind).get("__init_subclass__")

    def init_subclass(subclass: Any, /, **keywords: Any) -> None:
        (own.__get__(None, subclass) if own else super(kind, subclass).__init_subclass__)(**keywords)
        _watch_construction(subclass)

    kind.__init_subclass__ = classmethod(init_subclass)  # type: ignore[method-assign, assignment]


def _watch_construction(kind: type[nn.Module]) -> None:
    for subclass in kind.__subclasses__():
        _watch_construction(subclass)
    if hasattr(construct := kind.__init__, _IS_OURS) and getattr(construct, _IS_OURS) is construct:
        return

    @functools.wraps(construct)
    def init(module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        construct(module, *args, **kwargs)
        if (support := getattr(type(module), _SUPPORT, None)) and not torch.compiler.is_dynamo_compiling():
            vars(module)[_UNDECIDED] = config.resolve(**support.options)
            if type(module).__init__ is init:
                _decide(module)

    setattr(init, _IS_OURS, init)  # itself, since `functools.wraps` would hand a flag on to another's wrapper
    kind.__init__ = init  # type: ignore[method-assign, assignment]


def _decide(module: nn.Module) -> None:
    support, options = getattr(type(module), _SUPPORT), vars(module).pop(_UNDECIDED, None)
    if options and (support.enable_if is None or support.enable_if(module)):
        vars(module)[DISPATCHER] = _InstanceDispatcher(
            type(module), Request(support.fullgraph, support.dynamic, options)
        )


class _InstanceDispatcher(Dispatcher):
    def __init__(self, kind: type[nn.Module], request: Request) -> None:
        self._kind, self._asked = kind, request
        if request.dynamic is None:
            request = dataclasses.replace(request, dynamic=dict.fromkeys(_tensor_parameters(kind.forward), 0))
        super().__init__(types.MethodType(kind.forward, kind), kind.__name__, request)
        self.checks_dims = self._asked.dynamic is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return _InstanceDispatcher, (self._kind, self._asked)

    def __deepcopy__(self, memo: dict[int, Any]) -> _InstanceDispatcher:
        return _InstanceDispatcher(self._kind, self._asked)


def _tensor_parameters(forward: Callable[..., Any]) -> list[str]:
    def is_tensor(annotation: Any) -> bool:
        if isinstance(text := getattr(annotation, "__forward_arg__", annotation), str):
            return bool(_TENSOR_AS_TEXT.fullmatch(text.strip("'\"")))
        if typing.get_origin(annotation) in (typing.Union, types.UnionType):
            return any(map(is_tensor, typing.get_args(annotation)))
        return isinstance(annotation, type) and (
            issubclass(annotation, torch.Tensor) or annotation.__name__.endswith("Tensor")
        )

    parameters = inspect.signature(forward).parameters.values()
    named = (one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD))
    return [one.name for one in named if is_tensor(one.annotation)]
