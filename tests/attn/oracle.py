"""Attention in float64, from a table of pairs that is filled in query by query. It shares no code with Lampwork."""

import itertools
import math

import torch


def band(queries, keys, causal=False, window=None):
    left, right = (None if side == -1 else side for side in window or (None, None))
    seen = torch.zeros(queries, keys, dtype=torch.bool)
    for i in range(queries):
        place = i if causal == "top_left" else i + keys - queries
        last = place if causal else keys if right is None else place + right
        seen[i, 0 if left is None else max(place - left, 0) : max(last + 1, 0)] = True
    return seen


def neighbors_along(size, window, stride, dilation, causal):
    """For each query on one axis, its keys."""
    found = []
    for token in range(size):
        peers, i = range(token % dilation, size, dilation), token // dilation
        if causal:
            leader = min(i // stride * stride + stride - 1, len(peers) - 1)
            found.append(peers[max(leader - window + 1, 0) : i + 1])
        else:
            leader = min(i // stride * stride + stride // 2, len(peers) - 1)
            first = min(max(leader - window // 2, 0), len(peers) - window)
            found.append(peers[first : first + window])
    return found


def neighbors(sizes, window, stride=1, dilation=1, causal=False):
    options = [x if isinstance(x, tuple | list) else [x] * len(sizes) for x in (window, stride, dilation, causal)]
    axes = [neighbors_along(*axis) for axis in zip(sizes, *options, strict=True)]
    seen = torch.zeros(*sizes, *sizes, dtype=torch.bool)
    for query in itertools.product(*map(range, sizes)):
        spans = (axis[i] for axis, i in zip(axes, query, strict=True))
        seen[(*query, *(slice(span.start, max(span.stop, 0), span.step) for span in spans))] = True
    return seen.reshape(math.prod(sizes), -1)


def weigh(query, key, value, seen, scale=None, mask=None, softcap=None):
    """`seen` broadcasts to [batch, heads, queries, keys]."""
    key, value = (x.double().repeat_interleave(query.shape[2] // key.shape[2], 2) for x in (key, value))
    scores = torch.einsum("bqhd,bkhd->bhqk", query.double(), key) * (query.shape[3] ** -0.5 if scale is None else scale)
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    seen = seen.to(query.device)
    if mask is not None:
        seen = seen & (mask if mask.dtype == torch.bool else mask != -math.inf)
        scores = scores if mask.dtype == torch.bool else scores + mask.double()
    sees = seen.any(-1, keepdim=True)
    scores = torch.where(sees, torch.where(seen, scores, -math.inf), 0)
    # Under a mask of -3e38, the gradient of an unshifted logsumexp is not the softmax, even in float64.
    shift = scores.detach().amax(-1, keepdim=True).nan_to_num(0, 0, 0) if scores.shape[-1] else scores.sum(-1, True)
    lse = torch.where(sees[..., 0], (scores - shift).logsumexp(-1) + shift[..., 0], -math.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1) * sees, value), lse.transpose(1, 2)


def attention(query, key, value, *, causal=False, window=None, varlen=None, block_table=None, key_lengths=None, **rest):
    """Takes the options of `lw.attention`, but for `backend` and `return_lse`. Returns the output and log-sum-exp."""
    if block_table is not None:
        pages = block_table.long().clamp(0, len(key) - 1)
        key, value = (x[pages].flatten(1, 2) for x in (key, value))
    lengths = [key.shape[1]] * len(key) if key_lengths is None else key_lengths.tolist()
    if varlen is None:
        spans = [(row, 0, query.shape[1], 0, length) for row, length in enumerate(lengths)]
    else:
        key_spans = itertools.pairwise(varlen.key_offsets.tolist())
        if block_table is not None:
            assert rest.get("mask") is None
            key_spans = [(n * key.shape[1], n * key.shape[1] + length) for n, length in enumerate(lengths)]
            key, value = (x.flatten(0, 1)[None] for x in (key, value))
        spans = [(0, *q, *k) for q, k in zip(itertools.pairwise(varlen.query_offsets.tolist()), key_spans, strict=True)]
    seen = torch.zeros(len(query), 1, query.shape[1], key.shape[1], dtype=torch.bool)
    for row, first, end, first_key, end_key in spans:
        seen[row, 0, first:end, first_key:end_key] = band(end - first, end_key - first_key, causal, window)
    return weigh(query, key, value, seen, **rest)


def neighborhood_attention(query, key, value, *, scale=None, **options):
    sizes = query.shape[1:-2]
    output, _ = weigh(*(x.flatten(1, -3) for x in (query, key, value)), neighbors(sizes, **options), scale)
    return output.unflatten(1, sizes)
