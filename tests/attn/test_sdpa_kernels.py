"""Grouped heads do not send a call to torch's math kernel, which holds every score in memory."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from lampwork.attn.backends import sdpa
from lampwork.integrations.dropout import attention_with_dropout
from tests.attn.test_attention_backends import Case, check_case, operands_of

GROUPED = Case(queries=16, keys=24, heads=(6, 2))
CASES = {
    "plain": GROUPED,
    "causal": GROUPED._replace(options={"causal": True}, keys=16),
    "top left": GROUPED._replace(options={"causal": "top_left"}),
    "mask": GROUPED._replace(options={"mask": torch.arange(24) % 3 > 0}),
    "window": GROUPED._replace(options={"window": (3, 1)}),
    "float32": GROUPED._replace(dtype=torch.float32),
    "value dim": GROUPED._replace(dims=(32, 16)),
    "large dim": GROUPED._replace(dims=(264, 264)),
}
FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


@pytest.fixture
def key_heads(monkeypatch):
    """Gives CPU tensors the rules of torch 2.11 on sm90. It gains the key's heads at each call."""
    attend, seen = F.scaled_dot_product_attention, []

    def fused(query, key, value, attn_mask, is_causal, **rest):
        is_flash = attn_mask is None and query.itemsize == 2 and query.shape[3] == value.shape[3] <= 256
        is_flash = is_flash and not (is_causal and query.shape[2] != key.shape[2])
        if not (is_flash or query.shape[1] == key.shape[1]):
            raise RuntimeError("No available kernel")
        seen.append(key.shape[1])
        return attend(query, key, value, attn_mask, is_causal=is_causal, **rest)

    monkeypatch.setattr(F, "scaled_dot_product_attention", fused)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(sdpa, "EFFICIENT_KERNEL_TAKES_GROUPED_HEADS", False)
    return seen


@pytest.mark.parametrize("name", CASES)
def test_keys_are_repeated_only_where_the_flash_kernel_refuses(key_heads, name):
    check_case(CASES[name], "sdpa", "cpu", with_lse=False)
    assert key_heads == [2 if name in ("plain", "causal") else 6]


def test_so_are_they_with_dropout(key_heads):
    attention_with_dropout(*operands_of(GROUPED, "cpu"), CASES["mask"].options["mask"][None], 0.1, False, None)
    assert key_heads == [6]


def test_the_cpus_flash_kernel_takes_grouped_heads_with_a_mask():
    with sdpa_kernel(FUSED):
        check_case(CASES["mask"], "sdpa", "cpu", with_lse=False)


if torch.cuda.is_available():

    @pytest.mark.cuda
    @pytest.mark.parametrize("case", CASES.values(), ids=CASES)
    def test_a_fused_kernel_takes_each_call(case):
        with sdpa_kernel(FUSED):
            check_case(case, "sdpa", "cuda", with_lse=False)
