"""What is checked about torch at each call. None of this imports Dynamo, which takes over a second."""

from __future__ import annotations

import contextlib
import json
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

_guards: Any = torch._C._dynamo.guards
_eval_frame: Any = torch._C._dynamo.eval_frame
_function_modes = torch._C._len_torch_function_stack
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_profiling = torch._C._autograd._profiler_enabled
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")

_Function = TypeVar("_Function", bound=Callable[..., Any])

THREADS = "num_threads"
MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
"""The attributes in which a module keeps its parameters, buffers and submodules."""
number_as_tensor: Callable[[float], torch.Tensor] = torch._as_tensor_fullprec

CALLS_A_MODULE = torch.nn.Module._call_impl.__code__


def global_settings() -> dict[str, Any]:
    """Grad mode, autocast, the default dtype and the other settings that tracing depends on, as JSON values."""
    settings: dict[str, Any] = json.loads(_guards.GlobalStateGuard().__getstate__())
    return settings


def attention_kernels() -> tuple[bool, ...]:
    """Which kernels `scaled_dot_product_attention` may take. Only one of them has a second derivative."""
    return tuple(getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _ATTENTION_KERNELS)


def allow_attention_kernels(allowed: Sequence[bool]) -> None:
    for name, is_allowed in zip(_ATTENTION_KERNELS, allowed, strict=True):
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(is_allowed)


class SettingsCheck:
    """Whether the named settings have these values, with no mode active and no forward-mode differentiation."""

    def __init__(self, expected: dict[str, Any]) -> None:
        self._expected = expected
        self._unchanged: Callable[[], bool] = lambda: False

    def passes(self) -> bool:
        watched = _function_modes() or _dispatch_modes() or forward_ad._current_level >= 0
        return not watched and (self._unchanged() or self._compare())

    def _compare(self) -> bool:
        # torch's quick check covers every setting, so it is renewed when one that does not matter has changed.
        snapshot = _guards.GlobalStateGuard()
        if not self._expected.items() <= json.loads(snapshot.__getstate__()).items():
            return False
        self._unchanged = snapshot.check
        return True


class TensorFacts(NamedTuple):
    """What a graph assumes about one of its tensors."""

    type: str
    dtype: str
    device: str
    requires_grad: int
    dispatch_keys: str
    shape: tuple[int | None, ...]
    """A size of None stands for any size."""
    strides: tuple[int | None, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorFacts:
        keys = torch._C._dispatch_keys(tensor) | torch._C._dispatch_tls_local_include_set()
        return cls(
            type(tensor).__name__,
            str(tensor.dtype),
            str(tensor.device),
            tensor.requires_grad,
            repr(keys - torch._C._dispatch_tls_local_exclude_set()),
            tuple(tensor.shape),
            tensor.stride(),
        )

    def difference(self, actual: TensorFacts) -> tuple[str, Any, Any] | None:
        """The first fact that is not true of `actual`: its name, the value assumed and the value found."""
        for name, assumed, found in zip(self._fields, self, actual, strict=True):
            if isinstance(assumed, tuple) and isinstance(found, tuple) and len(assumed) == len(found):
                if any(one not in (None, other) for one, other in zip(assumed, found, strict=True)):
                    return name, assumed, found
            elif assumed != found:
                return name, assumed, found
        return None


def tensors_check(examples: Sequence[torch.Tensor], facts: Sequence[TensorFacts]) -> Callable[..., bool]:
    """A test that its arguments are distinct tensors, each like its example except where `facts` leave a size open."""
    check: Callable[..., bool] = _guards.TensorGuards(
        *examples,
        dynamic_dims_sizes=[list(one.shape) for one in facts],
        dynamic_dims_strides=[list(one.strides) for one in facts],
    ).check
    return check


def observer() -> str | None:
    """What is watching or transforming each operator on this thread, if anything. A compiled graph would hide them."""
    if _dispatch_modes():
        return "a TorchDispatchMode is active"
    if any(type(mode) is not DeviceContext for mode in torch.overrides._get_current_function_mode_stack()):
        return "a TorchFunctionMode is active"
    if torch._C._functorch.peek_interpreter_stack() is not None:
        return "a torch.func transform is active"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is active"
    if torch.jit.is_tracing() or torch.fx._symbolic_trace.is_fx_symbolic_tracing():
        return "another tracer is active"
    return None


@contextlib.contextmanager
def modes_restored_on_error() -> Iterator[None]:
    """Grad mode and autocast."""
    grad_mode = torch.is_grad_enabled()
    casts = [(name, torch.is_autocast_enabled(name), torch.get_autocast_dtype(name)) for name in ("cpu", "cuda")]
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # they hold the guard of an inference mode that was entered
        torch.set_grad_enabled(grad_mode)
        for name, is_enabled, dtype in casts:
            torch.set_autocast_enabled(name, is_enabled)
            torch.set_autocast_dtype(name, dtype)
        raise


def opaque_to_dynamo(function: _Function) -> _Function:
    """Keeps Dynamo from compiling a call of `function` or anything below it. It can still inline the function."""
    skip = _eval_frame._FrameAction.SKIP
    _eval_frame.set_code_exec_strategy(function.__code__, _eval_frame._FrameExecStrategy(skip, skip))
    return function


def constant_to_dynamo(function: _Function) -> _Function:
    """Has Dynamo call a function of constants while it traces, and keep the result."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def with_varying_length(tensor: torch.Tensor) -> torch.Tensor:
    """An alias whose first dimension Dynamo will take to be dynamic from the start."""
    if torch.compiler.is_compiling():
        return tensor
    alias = tensor.detach()
    alias._dynamo_weak_dynamic_indices = {0}  # type: ignore[attr-defined]
    return alias


def flatten_by_attributes(kind: type, names: Sequence[str], stored_name: str) -> None:
    """Lets `torch.export` and its like take instances apart and rebuild them, without their constructor."""

    def rebuild(values: Any, _: Any) -> Any:
        instance: Any = object.__new__(kind)
        for name, value in zip(names, values, strict=True):
            setattr(instance, name, value)
        return instance

    _pytree.register_pytree_node(
        kind,
        lambda instance: ([getattr(instance, name) for name in names], None),
        rebuild,
        serialized_type_name=stored_name,
        flatten_with_keys_fn=lambda instance: ([(_pytree.GetAttrKey(n), getattr(instance, n)) for n in names], None),
    )


def needs_no_dispatch(tensors: Sequence[Any]) -> bool:
    """Whether calling an operator on these, some of which may be None, would do nothing but call its kernel."""
    if torch.compiler.is_compiling() or _function_modes() or _dispatch_modes() or torch.jit.is_tracing():
        return False
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or _is_profiling():
        return False
    learns = torch.is_grad_enabled()
    for x in tensors:
        if x is not None and (type(x) is not torch.Tensor or (learns and x.requires_grad) or x.is_neg() or x.is_meta):
            return False
    return True


def watching_operators(watch: Callable[[Any, Sequence[Any]], None]) -> contextlib.AbstractContextManager[Any]:
    """Inside the block, `watch` is given each ATen operator and its arguments, before that runs."""

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            watch(func, args)
            return func(*args, **kwargs or {})

    return Watcher()  # type: ignore[no-untyped-call]
