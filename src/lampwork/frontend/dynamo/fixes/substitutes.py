"""What is traced in place of a function of torch's that would give another answer, or fix a size."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.scan import scan
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_flatten, tree_unflatten

_eager_encode = nn.TransformerEncoder.forward
_EAGER_RECURRENT: Any = {
    "LSTM": nn.LSTM.forward,
    "GRU": nn.GRU.forward,
    "RNN_TANH": nn.RNN.forward,
    "RNN_RELU": nn.RNN.forward,
}


def encode(
    encoder: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    """Where all padding is on the right, eager drops it by way of a nested tensor, and puts zeros in its place."""
    if src_key_padding_mask is None or mask is not None or not _may_nest(encoder, src):
        return _eager_encode(encoder, src, mask, src_key_padding_mask, is_causal)
    output, is_padding = src, src_key_padding_mask != 0
    on_the_right = (is_padding[:, :-1] <= is_padding[:, 1:]).all()
    for layer in encoder.layers:
        output = layer(output, src_mask=None, is_causal=bool(is_causal), src_key_padding_mask=src_key_padding_mask)
    output = output.masked_fill((on_the_right & is_padding)[..., None], 0)
    return output if encoder.norm is None else encoder.norm(output)


def _may_nest(encoder: Any, src: Tensor) -> bool:
    """Without `mask_check`, torch nests under a compiler too."""
    first = encoder.layers[0]
    if not (getattr(encoder, "use_nested_tensor", False) and getattr(encoder, "mask_check", True)):
        return False
    if first.training or src.dim() != 3 or torch.is_autocast_enabled() or not torch.backends.mha.get_fastpath_enabled():
        return False
    return not (torch.is_grad_enabled() and any(x.requires_grad for x in (src, *first.parameters())))


def scan_in_order(combine_fn: Any, xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise") -> Any:
    """On a CPU torch halves the sequence again and again, which would fix its length. One loop does less work."""
    parts, structure = tree_flatten(xs)
    needs_gradients = torch.is_grad_enabled() and any(one.requires_grad for one in parts)
    if combine_mode != "generic" or needs_gradients or not all(one.is_cpu for one in parts):
        return associative_scan(combine_fn, xs, dim, reverse, combine_mode)

    def step(state: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        *totals, is_first = state
        combined = tree_flatten(combine_fn(tree_unflatten(totals, structure), tree_unflatten(items, structure)))[0]
        totals = [torch.where(is_first, item, one).contiguous() for item, one in zip(items, combined, strict=True)]
        return [*totals, torch.zeros_like(is_first)], [one.clone() for one in totals]

    parts = [(one.flip(dim) if reverse else one).movedim(dim, 0) for one in parts]
    first = [*(one.new_zeros(one.shape[1:]) for one in parts), torch.ones((), dtype=torch.bool)]
    stacks = [one.movedim(0, dim) for one in scan(step, first, parts)[1]]
    return tree_unflatten([one.flip(dim) if reverse else one for one in stacks], structure)


def recur(layer: Any, input: Any, hx: Any = None) -> Any:
    """Torch compares sizes with the number of packed sequences, which is data. The layer's kernel checks them too."""
    if not isinstance(input, PackedSequence) or torch.is_grad_enabled():
        return _EAGER_RECURRENT[layer.mode](layer, input, hx)
    data, sizes, order, back = input
    layer._update_flat_weights()
    layer.check_input(data, sizes)
    is_lstm = layer.mode == "LSTM"
    if hx is None:
        rows: Any = sizes[0].item() if order is None else order.shape[0]
        count = layer.num_layers * (1 + layer.bidirectional)
        torch._check(rows >= 1)
        hx = data.new_zeros(count, rows, layer.proj_size or layer.hidden_size)
        hx = (hx, data.new_zeros(count, rows, layer.hidden_size)) if is_lstm else hx
    else:
        hx = layer.permute_hidden(hx, order)
    settings = layer.bias, layer.num_layers, layer.dropout, layer.training, layer.bidirectional
    output, *last = getattr(torch, layer.mode.lower())(data, sizes, hx, layer._flat_weights, *settings)
    return PackedSequence(output, sizes, order, back), layer.permute_hidden(tuple(last) if is_lstm else last[0], back)


METHODS: dict[type[nn.Module], Any] = {nn.TransformerEncoder: encode, nn.LSTM: recur, nn.GRU: recur, nn.RNN: recur}
"""What stands for the `forward` of each class."""
SUBSTITUTES = {kind.forward.__code__: one for kind, one in METHODS.items()} | {associative_scan.__code__: scan_in_order}
