"""What goes in a graph in place of the functions of torch's that take no symbolic length."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, _refs
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

_LEAST_ENVELOPE = 1e-11


def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """Torch's own also checks its window by reading it, which cannot be traced."""
    hop, frames = n_fft // 4 if hop_length is None else hop_length, input.shape[-1]
    whole, start = n_fft + hop * (frames - 1), n_fft // 2 if center else 0
    signal = _refs.istft(input, n_fft, hop, win_length, window, False, normalized, onesided, None, return_complex)
    end = whole - start if length is None else start + length

    weights = input.real.new_ones(win_length or n_fft) if window is None else window
    weights = pad(weights, ((n_fft - len(weights)) // 2, (n_fft - len(weights) + 1) // 2))
    envelope = torch.ops.aten.unfold_backward(weights.square().expand(frames, n_fft), (whole,), 0, n_fft, hop)
    places = torch.arange(whole, device=input.device)
    is_unseen = (places < start) | (places >= end)
    torch._assert_async((is_unseen | ~(envelope.abs() < _LEAST_ENVELOPE)).all(), "istft: window overlap add min: 1")
    result: Tensor = pad(signal, (-start, end - whole))  # it cuts or pads, with no guard on which
    return result


def pad_packed(data: Tensor, sizes: Tensor, batch_first: bool, fill: Any, length: int) -> tuple[Tensor, Tensor]:
    padded, lengths = torch._pad_packed_sequence(data, sizes, False, fill, -1)
    if not (statically_known_true(length == sizes.shape[0]) or statically_known_true(length <= 0)):
        torch._check(length >= sizes.shape[0])
        padded = pad(padded, (*(0, 0) * data.dim(), 0, length - sizes.shape[0]), value=fill)
    return padded.transpose(0, 1) if batch_first else padded, lengths


REPLACEMENTS: dict[Any, Any] = {
    torch.istft: istft,
    Tensor.istft: istft,
    "istft": istft,
    torch._pad_packed_sequence: pad_packed,
}
"""By the target of a node."""


class Replacing(TorchFunctionMode):
    """For `torch.export`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return REPLACEMENTS.get(function, function)(*args, **kwargs or {})
