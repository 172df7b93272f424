"""Joins a linear layer to a cross-entropy that alone reads its logits, so that they are never all in memory.

The gradients are found along with the loss, a few rows at a time, and the backward pass only scales them.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lampwork.frontend.autodiff.recording import Recording
from lampwork.ir.primitives import TUNED
from lampwork.ir.sizes import estimate
from lampwork.ir.training_operators import LINEAR_CROSS_ENTROPY, LOGITS_AT_ONCE
from lampwork.support.pytorch import aten

_KEEP_ROWS = ("view", "reshape", "flatten", "contiguous", "float", "to")
_PARAMETERS = inspect.signature(F.cross_entropy)
_USUAL = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0.0}


class _Logits(NamedTuple):
    rows: Callable[[], Tensor]
    """Gives the layer's input, cut and reshaped as the logits have been."""
    operands: list[Tensor]
    versions: list[int]
    dtype: torch.dtype


class LossFusion:
    """Follows each layer's result through the walk. The layer's own calls are then dead, and the passes drop them."""

    def __init__(self, recording: Recording) -> None:
        self._recording, self._logits = recording, dict[Any, _Logits]()

    def note(self, node: fx.Node, args: Any, result: Any) -> None:
        if not (isinstance(result, Tensor) and aten.has_memory(result)):  # a transform's tensors have none
            return
        if not (result.requires_grad and result.dtype in TUNED and _has_one_reader(node)):
            return
        if node.target is F.linear and not node.kwargs:
            is_large = estimate(self._recording.convert(result.numel())) > LOGITS_AT_ONCE
            operands = [one for one in args if one is not None]
            if is_large and result.is_cpu and [one.dim() for one in operands[1:]] in ([2], [2, 1]):
                self._logits[node] = _Logits(lambda: args[0], operands, aten.versions(operands), result.dtype)
        elif node.args and isinstance(node.args[0], fx.Node) and (logits := self._logits.get(node.args[0])):
            if result.dtype not in (logits.dtype, torch.float32) or not result.is_cpu or result.dim() == 0:
                return
            if not statically_known_true(result.shape[-1] == logits.operands[1].shape[0]):
                return
            if node.op == "call_method" and node.target in _KEEP_ROWS:
                self._logits[node] = logits._replace(
                    rows=lambda: logits.rows().reshape(*result.shape[:-1], logits.operands[1].shape[1])
                )
            elif node.target is operator.getitem and _keeps_columns(args[1], result.dim()):
                self._logits[node] = logits._replace(rows=lambda: logits.rows()[args[1]])

    def loss(self, node: fx.Node, args: Any, keywords: Any) -> Tensor | None:
        """The result of a node, if it is such a cross-entropy."""
        logits = self._logits.get(node.args[0]) if node.target is F.cross_entropy and node.args else None
        if logits is None or aten.versions(logits.operands) != logits.versions or not torch.is_grad_enabled():
            return None
        (bound := _PARAMETERS.bind(*args, **keywords)).apply_defaults()
        given, target, ignored, reduction = map(
            bound.arguments.__getitem__, ("input", "target", "ignore_index", "reduction")
        )
        is_usual = all(
            type(bound.arguments[name]) is type(usual) and bound.arguments[name] == usual
            for name, usual in _USUAL.items()
        )
        if (
            not is_usual
            or reduction not in ("mean", "sum")
            or (given.dim(), target.dim(), target.dtype) != (2, 1, torch.int64)
        ):
            return None
        x, weight, *bias = (one.to(logits.dtype) for one in (logits.rows(), *logits.operands[1:]))
        total = _SummedLoss.apply(x.clone(), weight, bias[0].clone() if bias else None, target, ignored)  # type: ignore[no-untyped-call]
        if reduction == "mean":  # with no target it is NaN, and the gradients are zero
            count = (target != ignored).sum()
            total = total / count.clamp(min=1) + torch.where(count == 0, torch.nan, 0.0).to(total.dtype)
        return total.to(torch.float32 if torch.is_autocast_enabled("cpu") else given.dtype)  # type: ignore[no-any-return]


def _has_one_reader(node: fx.Node) -> bool:
    return sum(user.op != "call_method" or user.target != "size" for user in node.users) == 1


def _keeps_columns(index: Any, rank: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    is_whole = parts[-1] == slice(None) if all(isinstance(one, slice) or one is ... for one in parts) else None
    return is_whole or (is_whole is not None and len(parts) < rank and ... not in parts)


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignored: int) -> Any:
        losses, *grads = LINEAR_CROSS_ENTROPY(x, weight, bias, target, ignored, context.needs_input_grad[:3])
        context.save_for_backward(x, weight, bias, target, *grads)
        context.ignored = ignored
        return losses.sum()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Any:
        x, weight, bias, target, *grads = context.saved_tensors
        needs = context.needs_input_grad[:3]
        if torch.is_grad_enabled():
            total = F.cross_entropy(
                F.linear(x, weight, bias).float(), target, ignore_index=context.ignored, reduction="sum"
            )
            wanted = [one for one, is_needed in zip((x, weight, bias), needs, strict=True) if is_needed]
            found = list(torch.autograd.grad(total, wanted, grad, create_graph=True))
            return *(found.pop(0) if is_needed else None for is_needed in needs), None, None
        for one in (x, weight, target, *([] if bias is None else [bias])):
            torch.empty_like(one)  # a dead read, which keeps it saved for a second derivative
        return (
            *((one * grad).to(x.dtype) if is_needed else None for one, is_needed in zip(grads, needs, strict=True)),
            None,
            None,
        )
