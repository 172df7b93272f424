"""What quantized bytes and rounded activations stand for, in plain torch. The kernels are tested against this."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from lampwork.ir.formats import LINE, PANEL, Activations, Layout


def rotation(block: int) -> Tensor:
    """What a block of activations is multiplied by. It is symmetric, and orthogonal but for its size."""
    hadamard = torch.ones(1, 1, device="cpu", dtype=torch.float32)
    while block % (2 * len(hadamard)) == 0:
        hadamard = torch.kron(hadamard.new_tensor([[1, 1], [1, -1]]), hadamard)
    parts = block // len(hadamard)
    return torch.kron(torch.eye(parts).to(hadamard) - 2 / parts, hadamard) if parts > 1 else hadamard


def dequantize(packed: Tensor, layout: Layout, scaling: Tensor | None = None) -> Tensor:
    """The float32 weight, as `[groups * columns, channels, taps]`."""
    block_lines = layout.header_lines + layout.block * layout.format.bits // 32
    panels = packed[LINE:].view(-1, 1 + layout.blocks * block_lines, PANEL, 4)
    lanes = panels[:, 1:].unflatten(1, (layout.blocks, block_lines)).permute(0, 3, 1, 2, 4)
    lanes = lanes.reshape(layout.groups, -1, *lanes.shape[2:])[:, : layout.columns].flatten(0, 1)

    scales = lanes[:, :, 0, 2:].contiguous().view(torch.bfloat16).float()
    headers, weights = lanes[:, :, 1 : layout.header_lines], lanes[:, :, layout.header_lines :]
    codes = weights.view(torch.int8).flatten(2) if layout.format.bits == 8 else _int4_codes(headers, weights)
    values: Tensor = codes * scales
    if layout.is_rotated:
        values = values @ rotation(layout.block).to(values)
    values = values.flatten(1)[:, : layout.taps * layout.pitch].unflatten(1, (layout.taps, layout.pitch))
    values = values[..., : layout.channels].transpose(1, 2)
    if scaling is None:
        return values
    return values * scaling.view(2, layout.groups, -1, 1)[0].repeat_interleave(layout.columns, 0)


def _int4_codes(headers: Tensor, weights: Tensor) -> Tensor:
    """Both are `[column, block, line, byte]`."""
    nibbles = torch.stack([weights & 15, weights >> 4], -2).reshape(*weights.shape[:2], -1, 8, 2, 2).int()
    grids = torch.stack([headers & 15, headers >> 4], -1).reshape(*headers.shape[:3], 2, 4).transpose(-1, -2).int()
    grids = grids.flatten(2, 3)[:, :, : nibbles.shape[2], None, :, None]
    return ((nibbles - 8 + (grids >> 3)) * (grids & 7 | 8)).flatten(2)


def rounded(rows: Tensor, activations: Activations, scaling: Tensor | None = None) -> Tensor:
    """The float32 values that `[rows, groups * channels]` stands for once it is rounded."""
    rows = rows.float()
    multipliers, zeros = (rows.new_ones(()), rows.new_zeros(())) if scaling is None else scaling.view(2, -1)
    if activations.rounding == "fixed":
        return (((rows * multipliers + zeros).clamp(1, 255) + (rows - rows)).round() - zeros) / multipliers

    block, matrix = activations.block, rotation(activations.block)
    by_group = (rows * multipliers).unflatten(1, (activations.groups, activations.channels))
    exact = pad(by_group, (0, -activations.channels % block)).unflatten(2, (-1, block)) @ matrix
    kept = torch.zeros_like(exact)
    for _ in range(2 if activations.rounding == "int16" else 1):
        rest = exact - kept
        scales = torch.cat([rest, rest[..., ::2] + rest[..., 1::2]], -1).abs().amax(-1, keepdim=True) / 127
        kept = kept + torch.where(scales == 0, 0, rest / scales).round() * scales
    return (kept @ matrix / (block & -block)).flatten(2)[..., : activations.channels].flatten(1) / multipliers
