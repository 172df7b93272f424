"""A block of cross-attention compiles whole, forward and backward, on every backend."""

import pytest
import torch
from torch import nn

import lampwork as lw

# From (batch, heads, dim) to (queries, keys). The lengths of one entry share a graph.
SHAPES = {
    (1, 4, 128): [(128, 128)],
    (1, 1, 128): [(128, 128), (128, 1024), (128, 13568), (128, 13496)],
    (1, 1, 32): [(128, 13496), (32, 13496), (77, 8504)],
    (3, 1, 32): [(77, 8504)],
    (1, 1, 64): [(40, 12296)],
    (1, 2, 64): [(40, 12296)],
}
COMPILERS = {"lampwork": lw.compile, "inductor": torch.compile}


class Block(nn.Module):
    def __init__(self, heads, dim):
        super().__init__()
        width, self.heads = heads * dim, heads
        self.to_query = nn.Linear(width, width)
        self.to_key_and_value = nn.Linear(width, 2 * width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x, context, **options):
        query = self.to_query(x).unflatten(2, (self.heads, -1))
        key, value = self.to_key_and_value(context).unflatten(2, (2, self.heads, -1)).unbind(2)
        return self.mlp(lw.attention(query, key, value, **options).flatten(2))


def forward_and_backward(block, inputs, upstream, options):
    output = block(*inputs, **options)
    return output, *torch.autograd.grad(output, inputs, upstream)


def check_block(backend, compiler, causal, is_packed, shape):
    (batch, heads, dim), lengths = shape, SHAPES[shape]
    lw.reset()
    torch.compiler.reset()
    block = Block(heads, dim).to(backend.device, torch.float16)
    compiled = COMPILERS[compiler](block, fullgraph=True)

    def random(tokens):
        rows = (1, batch * tokens) if is_packed else (batch, tokens)
        return torch.randn(*rows, heads * dim, device=backend.device, dtype=torch.float16)

    for queries, keys in lengths:
        options = {"causal": causal, "backend": backend.name}
        if is_packed:
            options["varlen"] = lw.Varlen.from_lengths([queries] * batch, [keys] * batch).to(backend.device)
        for _ in range(2):
            inputs, upstream = [random(queries).requires_grad_(), random(keys).requires_grad_()], 0.1 * random(queries)
            if len(lengths) > 1:
                for tensor in inputs:
                    torch._dynamo.maybe_mark_dynamic(tensor, 1)
            try:
                expected = forward_and_backward(block, inputs, upstream, options)
            except ValueError as error:
                if "it does not support" not in str(error):
                    raise
                return str(error)
            actual = forward_and_backward(compiled, inputs, upstream, options)
            torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    return None


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "x".join(map(str, shape)))
@pytest.mark.parametrize("is_packed", [False, True], ids=["batched", "packed"])
@pytest.mark.parametrize("causal", [False, "top_left", "bottom_right"])
@pytest.mark.parametrize("compiler", COMPILERS)
def test_every_combination(backend, compiler, causal, is_packed, shape):
    if backend == ("triton", "cpu"):
        pytest.skip("these sizes take Triton's interpreter minutes")
    if refusal := check_block(backend, compiler, causal, is_packed, shape):
        pytest.skip(refusal)


@pytest.mark.parametrize(
    ("backend", "compiler", "causal", "is_packed", "shape"),
    [
        (("native", "cpu"), "lampwork", "bottom_right", True, (1, 1, 32)),
        (("native", "cpu"), "inductor", "top_left", True, (3, 1, 32)),
        (("flash2", "cpu"), "lampwork", "bottom_right", False, (1, 1, 64)),
        (("flash3", "cpu"), "lampwork", False, True, (3, 1, 32)),
        (("natten", "cpu"), "lampwork", "top_left", True, (1, 4, 128)),
        (("sdpa", "cpu"), "lampwork", False, False, (1, 2, 64)),
        (("reference", "cpu"), "lampwork", "top_left", False, (1, 4, 128)),
    ],
    indirect=["backend"],
    ids=lambda value: "-".join(map(str, value)) if isinstance(value, tuple) else None,
)
def test_a_sample(backend, compiler, causal, is_packed, shape):
    assert check_block(backend, compiler, causal, is_packed, shape) is None
