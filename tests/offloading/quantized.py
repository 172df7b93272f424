"""A wrapper subclass like those of torchao: a float matrix that is held as integers, with a scale for each row."""

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


class Quantized(Tensor):
    @staticmethod
    def __new__(cls, integers, scales):
        return Tensor._make_wrapper_subclass(cls, integers.shape, dtype=scales.dtype, device=integers.device)

    def __init__(self, integers, scales):
        self.integers, self.scales = integers, scales

    def __repr__(self):
        return f"Quantized({self.integers}, {self.scales})"

    def __tensor_flatten__(self):
        return ["integers", "scales"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, shape, strides):
        return Quantized(**inner)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        first, kwargs = args[0], kwargs or {}
        if function in (aten.detach.default, aten.clone.default):
            return cls(function(first.integers), function(first.scales))
        if function is aten._to_copy.default:
            where = {"device": kwargs.get("device"), "non_blocking": kwargs.get("non_blocking", False), "copy": True}
            return cls(first.integers.to(**where), first.scales.to(**where))
        if function is aten.mul_.Tensor:
            first.scales.mul_(args[1])
            return first
        args = tree_map_only(Quantized, lambda one: one.integers * one.scales, args)
        return function(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function in (nn.functional.linear, Tensor.__getitem__):
            args = [one.integers * one.scales if isinstance(one, Quantized) else one for one in args]
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


def quantized(tower):
    for block in tower.blocks:
        scales = (weight := block.linear.weight.detach()).abs().amax(1, keepdim=True) / 127
        block.linear.weight = nn.Parameter(Quantized((weight / scales).round().to(torch.int8), scales), False)
    return tower
