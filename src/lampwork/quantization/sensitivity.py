"""Measures how far an error in each convolution's result reaches the model's own, from a few gradients."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lampwork.support.pytorch import pytrees

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_COHERENCE = 0.05
"""The share of rounding errors that an image's pixels have in common, as in a plain background. Pooling keeps those."""


class _Probes(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.anchor = torch.zeros((), device="cpu", requires_grad=True)
        """Every convolution's result depends on it, so the backward pass goes to each and to no weight."""
        self.found: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if (
            getattr(func, "__name__", "").partition(".")[0] in _CONVOLUTIONS
            and len(args) > 1
            and torch.is_grad_enabled()
        ):
            address, channels, result = args[1].data_ptr(), 1 - args[1].dim(), result + self.anchor

            def note(gradient: Tensor) -> None:
                pixels = gradient.float().flatten(channels + 1)
                squares = pixels.square().sum(-1) + _COHERENCE * pixels.sum(-1).square()
                squares = squares.reshape(-1, squares.shape[-1]).sum(0).cpu()
                self.found[address] = self.found.get(address, 0) + squares

            result.register_hook(note)
        return result


def sensitivities(
    function: Callable[..., Any], calls: Sequence[tuple[Sequence[Any], Mapping[str, Any]]]
) -> dict[int, Tensor]:
    """By each weight's address: the results' relative squared error for noise of variance 1 in each output channel.

    It is empty for a model that has no gradients to give, such as one that returns only classes.
    """
    probes, generator = _Probes(), torch.Generator().manual_seed(0)
    for args, kwargs in calls:
        try:
            with torch.enable_grad(), probes:
                results = [
                    one for one in pytrees.leaves(function(*args, **kwargs)) if getattr(one, "requires_grad", False)
                ]
            sizes = [float(one.detach().float().norm()) * (len(results) * len(calls)) ** 0.5 for one in results]
            directions = [
                torch.randn(one.shape, generator=generator, device="cpu").to(one) / size
                for one, size in zip(results, sizes, strict=True)
            ]
            torch.autograd.grad(results, probes.anchor, directions)
        except (RuntimeError, ValueError):
            return {}
    return {address: squares for address, squares in probes.found.items() if squares.isfinite().all()}
