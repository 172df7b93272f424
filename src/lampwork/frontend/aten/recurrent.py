"""The shapes of recurrent layers' results. Torch finds them by unrolling, which would fix the sequence's length."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._subclasses.fake_impls import op_implementations_dict

from lampwork.support.pytorch.aten import find
from lampwork.support.pytorch.patches import patched_entry
from lampwork.support.trees import leaves

LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
NAMES = (*LAYERS, "_pack_padded_sequence", "_pad_packed_sequence")


def is_one_call(arguments: Sequence[Any]) -> bool:
    """Gradients and autocast work on the steps, so they need the layer unrolled."""
    tensors = [one for one in leaves(arguments) if isinstance(one, Tensor)]
    needs_gradients = torch.is_grad_enabled() and any(one.requires_grad for one in tensors)
    return not (needs_gradients or torch.is_autocast_enabled("cpu")) and all(one.is_cpu for one in tensors)


def fake_results(name: str, *arguments: Any) -> tuple[Tensor, ...]:
    if name in LAYERS:
        return _of_a_layer(*arguments)
    return _packed(*arguments) if name == "_pack_padded_sequence" else _padded(*arguments)


def _of_a_layer(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    is_packed = isinstance(rest[3], bool) and isinstance(rest[2], list | tuple)
    hidden, _, _, _, _, _, is_bidirectional, *batch_first = rest[is_packed:]
    states, order = leaves(hidden), (1, 0, 2) if any(batch_first) else tuple(range(x.dim()))
    shape = (*x.shape[:-1], states[0].shape[2] * (1 + is_bidirectional))
    output = torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)
    return output, *(x.new_empty(one.shape) for one in states)


def _size_from_data(fake: Any, most: Any) -> Any:
    size = fake.fake_mode.shape_env.create_unbacked_symint()
    torch._check(size >= 1)
    torch._check(size <= most)
    return size


def _packed(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    total, steps = _size_from_data(x, x.shape[0] * x.shape[1]), _size_from_data(x, x.shape[batch_first])
    return x.new_empty((total, *x.shape[2:])), lengths.new_empty((steps,))


def _padded(data: Tensor, sizes: Tensor, batch_first: bool, _: Any, length: Any) -> tuple[Tensor, Tensor]:
    rows = _size_from_data(data, data.shape[0])
    padded = data.new_empty((length if length > 0 else sizes.shape[0], rows, *data.shape[1:]))
    return padded.transpose(0, 1) if batch_first else padded, sizes.new_empty((rows,))


@contextlib.contextmanager
def without_unrolling() -> Iterator[None]:
    """For `torch.export`, which reaches these operators through their kernels in Python."""

    def kernel(name: str, original: Any, *arguments: Any) -> Any:
        return fake_results(name, *arguments) if is_one_call(arguments) else original(*arguments)

    with contextlib.ExitStack() as stack:
        for name in LAYERS:
            for operator in (find(f"{name}.input"), find(f"{name}.data")):
                stack.callback(operator._dispatch_cache.clear)
                for key in (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd):
                    replacement = functools.partial(kernel, name, operator.py_kernels.get(key))
                    stack.enter_context(patched_entry(operator.py_kernels, key, replacement))
                operator._dispatch_cache.clear()
        pack, pad = map(find, NAMES[-2:])
        stack.enter_context(patched_entry(op_implementations_dict, pack, lambda _, __, *rest: _packed(*rest)))
        stack.callback(pad._dispatch_cache.clear)
        stack.callback(pad.py_kernels.pop, DispatchKey.CompositeImplicitAutograd)
        pad.py_impl(DispatchKey.CompositeImplicitAutograd)(_padded)
        yield
