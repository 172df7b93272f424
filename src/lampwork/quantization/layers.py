"""A layer whose weight is quantized. It keeps its code, and `weight` gives the floats that the bytes stand for."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lampwork.ir.formats import LINE, Layout
from lampwork.lowering.quantized import DEQUANTIZE, checked_layout
from lampwork.quantization import kernels

_SCALING = "weight_scaling"

_scalings: weakref.WeakValueDictionary[bytes, Tensor] = weakref.WeakValueDictionary()
"""By their contents. Layers round one input once only if they hold the same tensor, so loading must join equal ones."""


class QuantizedLayer(nn.Module):
    """The bytes are the parameter `weight`, so a state dict has the keys that it had, and tied weights stay tied."""

    weight_layout: tuple[int, ...]
    weight_shape: tuple[int, ...]
    weight_is_transposed: bool
    weight_scaling: Tensor | None
    weight_like: Tensor
    """It is empty. Its dtype follows `to`, as the floats' would have."""

    @property
    def weight(self) -> Tensor:
        stored = self._parameters["weight"], self._buffers[_SCALING]
        floats: Tensor = DEQUANTIZE(
            *stored, self.weight_layout, self.weight_shape, self.weight_is_transposed, self.weight_like.dtype
        )
        return floats

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), Layout.from_words(self.weight_layout).format.name)))

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """A scaling follows the model to another device, but a narrower dtype would no longer fit the bytes."""
        before = self._buffers[_SCALING]
        result = super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if before is not None and (after := self._buffers[_SCALING]) is not None and after.dtype != before.dtype:
            self._buffers[_SCALING] = before.to(after.device)
        return result

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Takes floats, which it quantizes, or bytes in any format, since a calibration may have chosen another."""
        given, errors = state.get(f"{prefix}weight"), rest[-1]
        try:
            if isinstance(given, Tensor) and given.is_floating_point():
                state[f"{prefix}weight"] = self._quantized(given)
                if (scaling := self._buffers[_SCALING]) is not None:
                    state[prefix + _SCALING] = scaling
            elif isinstance(given, Tensor):
                self._prepare_for(given, state, prefix)
        except ValueError as error:
            errors.append(f"cannot load {prefix}weight: {error}")
            return
        super()._load_from_state_dict(state, prefix, *rest)

    def _quantized(self, floats: Tensor) -> Tensor:
        if floats.shape != self.weight_shape:
            raise ValueError(f"its shape is {list(floats.shape)}, and the model's is {list(self.weight_shape)}")
        scaling, floats = self._buffers[_SCALING], floats.float() if floats.dtype == torch.float64 else floats
        filters = floats.T if self.weight_is_transposed else floats
        return kernels.pack(filters, Layout.from_words(self.weight_layout), None if scaling is None else scaling.cpu())

    def _prepare_for(self, packed: Tensor, state: dict[str, Any], prefix: str) -> None:
        if packed.dtype != torch.uint8 or packed.dim() != 1 or len(packed) < LINE:
            raise ValueError(
                f"it is {packed.dtype} {list(packed.shape)}, which is neither floats nor a quantized weight"
            )
        words, scaling = (
            packed[:LINE].clone().view(torch.int32).tolist()[: len(self.weight_layout)],
            state.get(prefix + _SCALING),
        )
        layout, own = checked_layout(words, packed, scaling), Layout.from_words(self.weight_layout)
        if Layout(own.format, layout.groups, layout.columns, layout.channels, layout.taps) != own:
            raise ValueError(f"it is {layout}, and the model's is {own}")
        parameter = self._parameters["weight"]
        assert parameter is not None
        if parameter.shape != packed.shape:
            parameter.data = parameter.new_empty(packed.shape)
        if scaling is not None:
            scaling = scaling.detach().to("cpu", copy=True)
            scaling = state[prefix + _SCALING] = _scalings.setdefault(scaling.numpy().tobytes(), scaling).to(
                parameter.device
            )
        self.weight_layout, self._buffers[_SCALING] = layout.words, scaling

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Each layer saves its own copy of a scaling, since safetensors refuses tensors that share memory."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if prefix + _SCALING in destination and not keep_vars:
            destination[prefix + _SCALING] = destination[prefix + _SCALING].clone()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        base = next(kind for kind in type(self).__mro__ if not issubclass(kind, QuantizedLayer))
        return _blank_layer, (base,), self.__getstate__()  # type: ignore[no-untyped-call]


def convert(
    layer: nn.Module, packed: nn.Parameter, layout: Layout, scaling: Tensor | None, is_transposed: bool
) -> None:
    floats = layer.get_parameter("weight")
    layer.register_buffer("weight_like", floats.detach().new_empty(0), persistent=False)
    layer.register_buffer(_SCALING, scaling)
    layer.register_parameter("weight", packed)
    described: Mapping[str, Any] = {
        "weight_layout": layout.words,
        "weight_shape": tuple(floats.shape),
        "weight_is_transposed": is_transposed,
    }
    vars(layer).update(described)
    layer.__class__ = _quantized_class(type(layer))  # type: ignore[arg-type]


@functools.cache
def _quantized_class(base: type[nn.Module]) -> type[nn.Module]:
    """It has the same name, since libraries look their settings up by that."""
    names = {name: getattr(base, name) for name in ("__qualname__", "__doc__")}
    return types.new_class(
        base.__name__, (QuantizedLayer, base), exec_body=lambda body: body.update(names, __module__=__name__)
    )


def _blank_layer(base: type[nn.Module]) -> nn.Module:
    return object.__new__(_quantized_class(base))  # type: ignore[arg-type]
