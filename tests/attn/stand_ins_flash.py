"""Stand-ins for flash-attn 2.8 and for three ages of FlashAttention 3."""

import math
from types import ModuleType

import torch

from tests.attn import oracle
from tests.attn.stand_ins_kernel import launch, require, require_indices, spans

NO_WINDOW = (-1, -1)


def _attend(
    version, q, k, v, softmax_scale, causal, window_size, softcap, *,
    cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None, lengths=None, table=None, **rest,
):  # fmt: skip
    for name, option in rest.items():
        harmless = name in ("deterministic", "rotary_interleaved", "num_splits")
        require(harmless or option is None or option == 0, f"the stand-in has no {name}", NotImplementedError)
    require(q.dtype in (torch.float16, torch.bfloat16), "only float16 and bfloat16")
    require(q.dim() == (4 if cu_seqlens_q is None else 3) and len(q) > 0, "q has the wrong shape")
    require(k.dim() == (3 if cu_seqlens_k is not None and table is None else 4), "k has the wrong shape")
    require(k.shape == v.shape and q.shape[-1] <= 256, "one head dim, of at most 256")
    require(version == 2 or q.shape[-1] % 8 == 0, "the head dim must be a multiple of 8")
    require(all(-1 <= side < 2**31 for side in window_size), "the window must be int32", TypeError)
    indices = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "lengths": lengths, "table": table}
    require_indices(**{name: tensor for name, tensor in indices.items() if tensor is not None})

    rows = range(len(q)) if cu_seqlens_q is None else spans(cu_seqlens_q, max_seqlen_q, len(q))
    if version == 2 and max_seqlen_q == 1 and q.shape[-2] > k.shape[-2] and window_size == NO_WINDOW:
        require(all(row.stop - row.start == 1 for row in rows) and len(rows) == len(q), "q cannot be regrouped")
    if table is not None:
        require(version == 3 or k.shape[1] % 256 == 0, "the page size must be a multiple of 256")
        require(((table >= 0) & (table < len(k))).all(), "illegal memory access")
        lengths = cu_seqlens_k.diff() if lengths is None else lengths
        k, v = k[table.long()].flatten(1, 2), v[table.long()].flatten(1, 2)
    if lengths is not None:
        require(((lengths >= 0) & (lengths <= k.shape[1])).all(), "illegal memory access")
        keys = [(row, slice(length)) for row, length in enumerate(lengths.tolist())]
    else:
        keys = range(len(k)) if cu_seqlens_k is None else spans(cu_seqlens_k, max_seqlen_k, len(k))

    left, right = window_size[0], 0 if causal else window_size[1]
    if version == 2:  # the window is judged against the keys alone
        room = max_seqlen_k or k.shape[1]
        left, right = (-1 if side >= room else side for side in (left, right))
        right = room if left >= 0 > right else right
    pieces = [
        (row, own, oracle.band(len(q[row]), len(k[own]), window=(left, right)))
        for row, own in zip(rows, keys, strict=True)
    ]
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    output, lse = launch(q, k, v, pieces, scale, softcap=softcap or None, blind=math.inf if version == 2 else -math.inf)
    if version == 3 and rest.get("deterministic") and q.shape[-1] > 192 and output.requires_grad:
        output.register_hook(lambda _: require(False, "no deterministic backward for a dim that rounds up to 256"))
    return output, lse.transpose(-1, -2).contiguous()


def _from_cache(version, q, k_cache, v_cache, cache_seqlens, **rest):
    require(k_cache.stride(-1) == v_cache.stride(-1) == 1, "the caches' last axis must be dense", AssertionError)
    require(rest.pop("k") is None and rest.pop("v") is None, "the stand-in cannot append", NotImplementedError)
    with torch.no_grad():
        return _attend(version, q, k_cache, v_cache, lengths=cache_seqlens, **rest)


def _module(name, *functions):
    module = ModuleType(name)
    vars(module).update({function.__name__: function for function in functions})
    return module


# Each function below hands its `locals()`, which are just its parameters, to one of these.


def _answer2(return_attn_probs, block_table=None, **arguments):
    output, lse = _attend(2, table=block_table, **arguments)
    dropout_mask = output.new_empty(0)
    return (output, lse, dropout_mask) if return_attn_probs else output


def _answer2_from_cache(return_softmax_lse, block_table, **arguments):
    output, lse = _from_cache(2, table=block_table, **arguments)
    return (output, lse) if return_softmax_lse else output


def _answer3(return_attn_probs, **arguments):
    output, lse = _attend(3, **arguments)
    return (output, lse) if return_attn_probs else output


def _answer3_from_cache(return_softmax_lse, page_table, **arguments):
    output, lse = _from_cache(3, table=page_table, **arguments)
    return (output, lse, None, None) if return_softmax_lse else output


# fmt: off
def flash2():
    def flash_attn_func(
        q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=NO_WINDOW, softcap=0.0,
        alibi_slopes=None, deterministic=False, return_attn_probs=False,
    ):
        return _answer2(**locals())

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
        causal=False, window_size=NO_WINDOW, softcap=0.0, alibi_slopes=None, deterministic=False,
        return_attn_probs=False, block_table=None,
    ):
        return _answer2(**locals())

    def flash_attn_with_kvcache(
        q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
        cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False,
        window_size=NO_WINDOW, softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0,
        return_softmax_lse=False,
    ):
        return _answer2_from_cache(**locals())

    module = _module("flash_attn", flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache)
    module.__version__ = "2.8.3.post2"
    return module


def flash3():
    """A recent build, which returns the log-sum-exp if asked."""

    def flash_attn_func(
        q, k, v, softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
        window_size=NO_WINDOW, attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False,
        sm_margin=0, return_attn_probs=False,
    ):
        return _answer3(**locals())

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None,
        softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
        window_size=NO_WINDOW, attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False,
        sm_margin=0, return_attn_probs=False,
    ):
        return _answer3(**locals())

    def flash_attn_with_kvcache(
        q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
        cache_batch_idx=None, cache_leftpad=None, page_table=None, cu_seqlens_q=None, cu_seqlens_k_new=None,
        max_seqlen_q=None, rotary_seqlens=None, q_descale=None, k_descale=None, v_descale=None, softmax_scale=None,
        causal=False, window_size=NO_WINDOW, attention_chunk=0, softcap=0.0, rotary_interleaved=True,
        scheduler_metadata=None, num_splits=0, pack_gqa=None, sm_margin=0, return_softmax_lse=False,
    ):
        return _answer3_from_cache(**locals())

    functions = flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
    return _module("flash_attn_3.flash_attn_interface", *functions)


def older_flash3(return_attn_probs):
    """A build that cannot be asked for the log-sum-exp. The earliest always return it; flash-attn 2.8.3's never."""

    def flash_attn_func(
        q, k, v, softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
        window_size=NO_WINDOW, attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False,
        sm_margin=0,
    ):
        return _answer3(**locals() | {"return_attn_probs": return_attn_probs})

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None,
        softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
        window_size=NO_WINDOW, attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False,
        sm_margin=0,
    ):
        return _answer3(**locals() | {"return_attn_probs": return_attn_probs})

    def _flash_attn_forward(
        q, k, v, k_new, v_new, qv, out, cu_seqlens_q, cu_seqlens_k, cu_seqlens_k_new, seqused_q, seqused_k,
        max_seqlen_q, max_seqlen_k, page_table, kv_batch_idx, leftpad_k, rotary_cos, rotary_sin, seqlens_rotary,
        q_descale, k_descale, v_descale, softmax_scale, causal, window_size=NO_WINDOW, attention_chunk=0, softcap=0.0,
        rotary_interleaved=True, scheduler_metadata=None, num_splits=1, pack_gqa=None, sm_margin=0,
    ):
        with torch.no_grad():
            return *_attend(3, **locals()), None, None

    functions = flash_attn_func, flash_attn_varlen_func, _flash_attn_forward, flash3().flash_attn_with_kvcache
    return _module("flash_attn_interface", *functions)
# fmt: on
