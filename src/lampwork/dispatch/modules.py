"""Compiled modules. Each is an instance of a subclass that has the original's name, and differs only in its calls."""

from __future__ import annotations

import copy
import dataclasses
import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from lampwork.dispatch.dispatcher import DISPATCHER, Dispatcher, Request
from lampwork.dispatch.eager_methods import watch_method
from lampwork.dispatch.generation import VARYING_IN_AN_ENCODER, with_mask
from lampwork.support.pytorch.state import opaque_to_dynamo

_ORIGINAL = "_lampwork_original"
_MODULE_GLOBALS = vars(nn.modules.module)
_twin_classes: weakref.WeakValueDictionary[int, type[nn.Module]] = weakref.WeakValueDictionary()


def compile_module(module: nn.Module, request: Request, *, inplace: bool = False) -> nn.Module:
    original = getattr(module, _ORIGINAL) if _is_twin(module) else module
    if isinstance(original, nn.parallel.DistributedDataParallel):
        inner = compile_module(original.get_submodule("module"), request, inplace=inplace)
        return module if inplace else _twin(original, getattr(inner, DISPATCHER))
    dispatcher = ClassDispatcher(eager_class(type(original)), request)
    if not inplace:
        return _twin(original, dispatcher)
    if getattr(module, "cls_to_become", None):
        raise ValueError(f"{dispatcher.name} changes its class at its first call; call it before compiling it in place")
    if module is original:
        module.__class__ = dispatcher.subclass
    else:
        object.__setattr__(module, DISPATCHER, dispatcher)
    return module


def compile_class(base: type[nn.Module], request: Request, *, inplace: bool) -> type[nn.Module]:
    """Compiles a module class, so that all its instances share their graphs."""
    if not inplace and not _awaits_its_name(base):
        return ClassDispatcher(eager_class(base), request).subclass
    for name, member in ClassDispatcher(base, request).members().items():
        setattr(base, name, member)
    return base


class ClassDispatcher(Dispatcher):
    def __init__(self, base: type[nn.Module], request: Request) -> None:
        super().__init__(types.MethodType(base.forward, base), base.__name__, request)
        self.base = base

    def members(self) -> dict[str, Any]:
        """What makes a class compiled."""
        dispatch, eager_call = self.dispatch, self.base.__call__

        @opaque_to_dynamo
        def compiled_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():  # not every version of it can bind a method
                return eager_call(module, *args, **kwargs)
            return dispatch(types.MethodType(eager_call, module), args, kwargs)

        return {"__call__": compiled_call, DISPATCHER: self, **_compiling_the_encoder(self.base)}

    @functools.cached_property
    def subclass(self) -> type[nn.Module]:
        eager_reduce: Any = self.base.__reduce_ex__

        def reduce(module: nn.Module, protocol: int) -> Any:
            build, arguments, *state = eager_reduce(module, max(protocol, 2))
            if type(module) is subclass and not _is_importable(subclass):
                build, arguments = _blank_module, (self,)
            return build, arguments, *state

        dispatch, eager_forward = self.dispatch, self.base.forward

        @functools.wraps(eager_forward)
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            """Some libraries call this directly. A call of the module has been through the dispatcher already."""
            if is_dynamo_compiling() or sys._getframe(1).f_globals is _MODULE_GLOBALS:
                return eager_forward(module, *args, **kwargs)
            return dispatch(types.MethodType(eager_forward, module), args, kwargs)

        subclass = _subclass(self.base, {"forward": forward, **self.members(), "__reduce_ex__": reduce})
        return subclass

    def __reduce__(self) -> tuple[Any, ...]:
        return ClassDispatcher, (self.base, self.request)

    def __deepcopy__(self, memo: dict[int, Any]) -> ClassDispatcher:
        return self


def _blank_module(dispatcher: ClassDispatcher) -> nn.Module:
    return object.__new__(dispatcher.subclass)


def eager_class(kind: type[nn.Module]) -> type[nn.Module]:
    dispatcher = vars(kind).get(DISPATCHER)
    return dispatcher.base if isinstance(dispatcher, ClassDispatcher) else kind


def _twin(original: nn.Module, dispatcher: Dispatcher) -> nn.Module:
    """A second module with the very same `__dict__`, so that a change to either is a change to both."""
    base = type(original)
    kind = _twin_classes.get(id(base)) or _twin_classes.setdefault(id(base), _twin_class(base))
    twin = object.__new__(kind)
    for name, value in (("__dict__", vars(original)), (_ORIGINAL, original), (DISPATCHER, dispatcher)):
        object.__setattr__(twin, name, value)
    return twin


def _is_twin(module: nn.Module) -> bool:
    return hasattr(type(module), _ORIGINAL)


def _twin_class(base: type[nn.Module]) -> type[nn.Module]:
    @opaque_to_dynamo
    def compiled_call(twin: Any, /, *args: Any, **kwargs: Any) -> Any:
        return twin._lampwork_dispatcher.dispatch(twin._lampwork_original, args, kwargs)

    @opaque_to_dynamo
    def compiled_forward(twin: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return base.forward(twin._lampwork_original, *args, **kwargs)
        return twin._lampwork_dispatcher.dispatch(types.MethodType(base.forward, twin._lampwork_original), args, kwargs)

    def attribute(twin: Any, name: str) -> Any:
        value = base.__getattr__(twin, name)
        if not is_dynamo_compiling() and isinstance(value, nn.Module):
            watch_method(twin, sys._getframe(1), twin._lampwork_dispatcher.state.log)
        return value

    def copier(make_copy: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
        return lambda twin, *memo: _twin(make_copy(twin._lampwork_original, *memo), twin._lampwork_dispatcher)

    def compiled_inner(twin: Any) -> nn.Module:
        inner = twin._lampwork_original.module
        return _twin(getattr(inner, _ORIGINAL, inner), twin._lampwork_dispatcher)

    # The wrapper's own work, with buckets and buffers, cannot be traced. It stays eager around a compiled `module`.
    calls: dict[str, Any] = (
        {"module": property(compiled_inner)}
        if issubclass(base, nn.parallel.DistributedDataParallel)
        else {
            "__call__": compiled_call,
            "forward": functools.wraps(base.forward)(compiled_forward),
            "__getattr__": attribute,
        }
    )
    members = {
        **calls,
        **_compiling_the_encoder(base),
        "__slots__": (_ORIGINAL, DISPATCHER),
        "__new__": lambda _, *args, **kwargs: base(*args, **kwargs),  # as when a Sequential is sliced
        "__copy__": copier(copy.copy),
        "__deepcopy__": copier(copy.deepcopy),
        "__reduce_ex__": lambda twin, _: (compile_module, (twin._lampwork_original, twin._lampwork_dispatcher.request)),
    }
    return _subclass(base, members)


def _compiling_the_encoder(base: Any) -> dict[str, Any]:
    """Transformers' `generate` asks a model for its encoder, and calls that by itself."""
    if not (hasattr(base, "generate") and hasattr(base, "get_encoder")):
        return {}
    eager_get, eager_generate = base.get_encoder, base.generate

    @functools.wraps(eager_generate)
    def generate(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return eager_generate(model, *args, **with_mask(model, args, kwargs))

    @functools.wraps(eager_get)
    def get_encoder(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        encoder = eager_get(model, *args, **kwargs)
        if is_dynamo_compiling() or not isinstance(encoder, nn.Module) or hasattr(encoder, DISPATCHER):
            return encoder
        whole, kind = getattr(model, DISPATCHER), type(encoder)
        if kind not in whole.parts:
            dynamic = whole.request.dynamic if isinstance(whole.request.dynamic, bool) else None
            whole.parts[kind] = ClassDispatcher(kind, dataclasses.replace(whole.request, dynamic=dynamic))
            whole.parts[kind].asked = VARYING_IN_AN_ENCODER
        return _twin(encoder, whole.parts[kind])

    return {"get_encoder": get_encoder, "generate": generate}


def _subclass(base: type[nn.Module], members: dict[str, Any]) -> type[nn.Module]:
    """It has the same name, since libraries write that into checkpoints and look settings up by it."""
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    return types.new_class(base.__name__, (base,), exec_body=lambda namespace: namespace.update(names | members))


def _is_importable(kind: type) -> bool:
    found: Any = sys.modules.get(kind.__module__)
    for name in kind.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is kind


def _awaits_its_name(kind: type) -> bool:
    """Whether the class is being decorated, and has a method that names it, as in `super(Net, self).__init__()`.

    Its name must then go on meaning the class itself. Nobody else holds it yet, so it can be changed in place.
    """
    name = kind.__name__
    for method in (one for one in vars(kind).values() if isinstance(one, types.FunctionType)):
        if name in method.__code__.co_names and method.__globals__.get(name) is not kind:
            return True
        for variable, cell in zip(method.__code__.co_freevars, method.__closure__ or (), strict=True):
            if variable == name and cell != types.CellType(kind):
                return True
    return False
