"""A stand-in for NATTEN 0.21, built with its CUDA kernels."""

import math
from types import ModuleType

import torch

from tests.attn import oracle
from tests.attn.stand_ins_kernel import launch, require, require_indices, spans


def _checked(query, key, value, rank):
    require(query.dim() == key.dim() == value.dim() == rank, f"tensors must have rank {rank}", ValueError)
    require(query.numel() and key.numel(), "a tensor is empty")
    fits = query.dtype != torch.float64 and query.shape[-1] % 8 == value.shape[-1] % 8 == 0
    require(fits, "no kernel fits", NotImplementedError)
    return query.contiguous(), key.contiguous(), value.contiguous()


def _attention(query, key, value, is_causal, scale, return_lse, **rest):
    query, key, value = _checked(query, key, value, 4)
    offsets = rest["cumulative_seqlen_Q"], rest["cumulative_seqlen_KV"]
    maxima = rest["max_seqlen_Q"], rest["max_seqlen_KV"]
    if offsets[0] is None:
        places = [(row, row) for row in range(len(query))]
    else:
        require_indices(cumulative_seqlen_Q=offsets[0], cumulative_seqlen_KV=offsets[1])
        require(len(query) == 1, "packed sequences have a batch of 1", ValueError)
        require(maxima[0] <= query.shape[1] and maxima[1] <= key.shape[1], "a maximum exceeds the total", ValueError)
        require((maxima[0] == 0) == (maxima[1] == 0), "only one maximum is zero", ValueError)
        sides = map(spans, offsets, maxima, (query.shape[1], key.shape[1]))
        places = [((0, rows), (0, keys)) for rows, keys in zip(*sides, strict=True)]
    causal = "top_left" if is_causal else False
    pieces = [(rows, keys, oracle.band(len(query[rows]), len(key[keys]), causal)) for rows, keys in places]
    # It says nothing of a query with no key, so that gets the worst answer.
    output, lse = launch(query, key, value, pieces, scale or query.shape[-1] ** -0.5, blind=math.nan, unwritten=0.0)
    return (output, lse) if return_lse else output


def _neighborhood(axes, query, key, value, kernel_size, stride, dilation, is_causal, scale, return_lse, **_):
    sizes = query.shape[1:-2]
    options = [(x,) * axes if isinstance(x, int) else x for x in (kernel_size, stride, dilation, is_causal)]
    for size, window, step, gap, causal in zip(sizes, *options, strict=True):
        require(isinstance(window, int) and window > 1, "kernel_size must be at least 2", ValueError)
        require(window * gap <= size and step <= window, "the window does not fit", ValueError)
        require(isinstance(causal, bool), "is_causal must be bools", ValueError)
    query, key, value = (x.flatten(1, axes) for x in _checked(query, key, value, axes + 3))
    seen = oracle.neighbors(sizes, *options)
    pieces = [(row, row, seen) for row in range(len(query))]
    output, lse = (x.unflatten(1, sizes) for x in launch(query, key, value, pieces, scale or query.shape[-1] ** -0.5))
    return (output, lse) if return_lse else output


# fmt: off
def natten():
    def attention(
        query, key, value, is_causal=False, scale=None, seqlens_Q=None, seqlens_KV=None, cumulative_seqlen_Q=None,
        cumulative_seqlen_KV=None, max_seqlen_Q=None, max_seqlen_KV=None, backend=None, q_tile_size=None,
        kv_tile_size=None, backward_q_tile_size=None, backward_kv_tile_size=None, backward_kv_splits=None,
        backward_use_pt_reduction=False, run_persistent_kernel=True, kernel_schedule=None, torch_compile=False,
        return_lse=False,
    ):
        return _attention(**locals())

    def on_grid(axes):
        def neighborhood(
            query, key, value, kernel_size, stride=1, dilation=1, is_causal=False, scale=None, additional_keys=None,
            additional_values=None, attention_kwargs=None, backend=None, q_tile_shape=None, kv_tile_shape=None,
            backward_q_tile_shape=None, backward_kv_tile_shape=None, backward_kv_splits=None,
            backward_use_pt_reduction=False, run_persistent_kernel=True, kernel_schedule=None, torch_compile=False,
            return_lse=False,
        ):
            return _neighborhood(**locals() | {"axes": axes})

        return neighborhood

    module = ModuleType("natten")
    vars(module).update(attention=attention, na1d=on_grid(1), na2d=on_grid(2), na3d=on_grid(3))
    vars(module).update(__version__="0.21.7", HAS_LIBNATTEN=True)
    return module
# fmt: on
