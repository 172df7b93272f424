"""A layer whose weight is quantized. It keeps its code, and `weight` gives the floats that the bytes stand for."""

from __future__ import annotations

import dataclasses
import functools
import types
import weakref
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lampwork.ir.formats import LINE, Layout
from lampwork.lowering.quantized import DEQUANTIZE, checked_layout
from lampwork.quantization import kernels

_scalings: weakref.WeakValueDictionary[bytes, Tensor] = weakref.WeakValueDictionary()
"""By their contents. Layers round one input once only if they hold the same tensor, so loading must join equal ones."""


class QuantizedLayer(nn.Module):
    """The bytes take each parameter's place, so a state dict has the keys that it had, and tied weights stay tied.

    Beside a parameter such as `weight` it has `weight_layout`, `weight_shape`, `weight_is_transposed`, the buffer
    `weight_scaling`, and the empty buffer `weight_like`, whose dtype follows `to` as the floats' would have.
    """

    quantized_names: ClassVar[tuple[str, ...]] = ()

    def layout_of(self, name: str) -> Layout:
        return Layout.from_words(getattr(self, f"{name}_layout"))

    def extra_repr(self) -> str:
        formats = dict.fromkeys(self.layout_of(name).format.name for name in self.quantized_names)
        return ", ".join(filter(None, (super().extra_repr(), *formats)))

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """A scaling follows the model to another device, but a narrower dtype would no longer fit the bytes."""
        before = {key: self._buffers[key] for key in map(_scaling_of, self.quantized_names)}
        result = super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for key, old in before.items():
            if old is not None and (new := self._buffers[key]) is not None and new.dtype != old.dtype:
                self._buffers[key] = old.to(new.device)
        return result

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Takes floats, which it quantizes, or bytes in any format, since a calibration may have chosen another."""
        for name in self.quantized_names:
            given, errors = state.get(prefix + name), rest[-1]
            try:
                if isinstance(given, Tensor) and given.is_floating_point():
                    state[prefix + name] = self._quantized(name, given)
                    if (scaling := self._buffers[_scaling_of(name)]) is not None:
                        state[prefix + _scaling_of(name)] = scaling
                elif isinstance(given, Tensor):
                    self._prepare_for(name, given, state, prefix + _scaling_of(name))
            except ValueError as error:
                errors.append(f"cannot load {prefix}{name}: {error}")
                return
        super()._load_from_state_dict(state, prefix, *rest)

    def _quantized(self, name: str, floats: Tensor) -> Tensor:
        if floats.shape != (shape := getattr(self, f"{name}_shape")):
            raise ValueError(f"its shape is {list(floats.shape)}, and the model's is {list(shape)}")
        scaling, floats = self._buffers[_scaling_of(name)], floats.float() if floats.dtype == torch.float64 else floats
        filters = floats.T if getattr(self, f"{name}_is_transposed") else floats
        return kernels.pack(filters, self.layout_of(name), None if scaling is None else scaling.cpu())

    def _prepare_for(self, name: str, packed: Tensor, state: dict[str, Any], scaling_key: str) -> None:
        if packed.dtype != torch.uint8 or packed.dim() != 1 or len(packed) < LINE:
            raise ValueError(
                f"it is {packed.dtype} {list(packed.shape)}, which is neither floats nor a quantized weight"
            )
        own, scaling = self.layout_of(name), state.get(scaling_key)
        layout = checked_layout(packed[:LINE].clone().view(torch.int32).tolist()[: len(own.words)], packed, scaling)
        if dataclasses.replace(layout, format=own.format) != own:
            raise ValueError(f"it is {layout}, and the model's is {own}")
        parameter = self._parameters[name]
        assert parameter is not None
        if parameter.shape != packed.shape:
            parameter.data = parameter.new_empty(packed.shape)
        if scaling is not None:
            scaling = scaling.detach().to("cpu", copy=True)
            scaling = state[scaling_key] = _scalings.setdefault(scaling.numpy().tobytes(), scaling).to(parameter.device)
        vars(self)[f"{name}_layout"], self._buffers[_scaling_of(name)] = layout.words, scaling

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Each layer saves its own copy of a scaling, since safetensors refuses tensors that share memory."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in (prefix + _scaling_of(name) for name in self.quantized_names):
            if key in destination and not keep_vars:
                destination[key] = destination[key].clone()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank_layer, (_base_of(self), self.quantized_names), self.__getstate__()  # type: ignore[no-untyped-call]


def convert(
    layer: nn.Module, name: str, packed: nn.Parameter, layout: Layout, scaling: Tensor | None, is_transposed: bool
) -> None:
    floats = layer.get_parameter(name)
    layer.register_buffer(f"{name}_like", floats.detach().new_empty(0), persistent=False)
    layer.register_buffer(_scaling_of(name), scaling)
    layer.register_parameter(name, packed)
    described = {"layout": layout.words, "shape": tuple(floats.shape), "is_transposed": is_transposed}
    vars(layer).update({f"{name}_{fact}": value for fact, value in described.items()})
    names = sorted((*getattr(layer, "quantized_names", ()), name))
    layer.__class__ = _quantized_class(_base_of(layer), tuple(names))  # type: ignore[arg-type]


def _scaling_of(name: str) -> str:
    return f"{name}_scaling"


def _base_of(layer: nn.Module) -> type[nn.Module]:
    kinds = (kind for kind in type(layer).__mro__ if not issubclass(kind, QuantizedLayer))
    return next(kind for kind in kinds if issubclass(kind, nn.Module))


def _floats(name: str) -> property:
    facts, scaling, like = (
        [f"{name}_{fact}" for fact in ("layout", "shape", "is_transposed")],
        _scaling_of(name),
        f"{name}_like",
    )

    def read(layer: Any) -> Any:
        described = [getattr(layer, fact) for fact in facts]
        return DEQUANTIZE(layer._parameters[name], layer._buffers[scaling], *described, layer._buffers[like].dtype)

    return property(read)


@functools.cache
def _quantized_class(base: type[nn.Module], names: tuple[str, ...]) -> type[nn.Module]:
    """It has the same name, since libraries look their settings up by that."""
    members = {name: getattr(base, name) for name in ("__qualname__", "__doc__")} | {
        name: _floats(name) for name in names
    }
    members |= {"__module__": __name__, "quantized_names": names}
    return types.new_class(base.__name__, (QuantizedLayer, base), exec_body=lambda body: body.update(members))


def _blank_layer(base: type[nn.Module], names: tuple[str, ...]) -> nn.Module:
    return object.__new__(_quantized_class(base, names))  # type: ignore[arg-type]
