"""What fusion and planning make of a graph. That the results are right is for the other tests."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lampwork as lw
from lampwork.ir import nodes
from lampwork.ir.builder import Array, Builder
from lampwork.ir.printer import format_graph
from lampwork.ir.verifier import InvalidGraphError, verify
from tests.agreement import assert_agrees

X, W = torch.randn(33, 40), torch.randn(40, 40) / 8
IMAGE, FILTERS = torch.randn(2, 8, 9, 9), torch.randn(8, 8, 3, 3) / 8


@pytest.mark.parametrize(
    ("function", "arguments", "kernels"),
    [
        (lambda x, w: F.gelu(F.linear(x, w, w[0])) + x, (X, W), 1),
        (lambda x, w: F.silu(x @ w) * (x @ w.T), (X, W), 2),
        (lambda x, w: F.layer_norm(x, (40,), w[0], w[1]), (X, W), 1),
        (lambda x: x.softmax(-1), (X,), 1),
        (lambda x: x * (x.square().mean(-1, keepdim=True) + 1).rsqrt(), (X,), 1),
        (lambda x, w: F.silu(F.group_norm(x, 4, w[0, :8], w[1, :8])), (IMAGE, W), 1),
        (
            lambda x, w, s: (F.batch_norm(F.conv2d(x, w, padding=1), s, s) + x).relu_(),
            (IMAGE, FILTERS, W[0, :8].abs()),
            3,
        ),
        (lambda x: x.T.reshape(8, -1).flip(0)[1:].clone(), (X,), 1),
        (lambda x: x.mul_(2).T, (X,), 1),
        (lambda x: x.T[3], (X,), 0),
    ],
    ids=["epilogue", "gate", "layer norm", "softmax", "rms norm", "group norm", "batch norm", "views", "write", "view"],
)
def test_kernel_count(function, arguments, kernels):
    assert lw.explain(assert_agrees(function, arguments)).kernels == kernels


@torch.no_grad()
def test_more_layers_need_no_more_code_or_memory():
    def report(layers):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(40, 40), nn.LayerNorm(40)) for _ in range(layers)))
        return lw.explain(assert_agrees(model, (X,), rtol=1e-4, atol=1e-4))

    few, many = report(2), report(12)
    assert (many.kernels, many.arena_bytes) == (6 * few.kernels, few.arena_bytes)
    assert many.source.count("\nvoid ") == few.source.count("\nvoid ")


@pytest.mark.parametrize("reduce", [torch.sum, torch.amax, torch.norm, lambda x: (x > 0).sum((1, 2))])
def test_a_long_reduction_is_cut_in_two(reduce):
    x = torch.randint(-9, 9, (301, 3, 210)).float().transpose(0, 1)
    assert lw.explain(assert_agrees(reduce, (x,))).kernels == 2


@pytest.mark.parametrize("reduce", [lambda x: x.sum((0, 1)), lambda x: x.amax((0, 1)), lambda x: x.norm(dim=(0, 1))])
def test_the_columns_of_a_large_matrix_are_reduced_in_bands(reduce):
    x = torch.randint(-9, 9, (330, 3, 301)).float()
    assert lw.explain(assert_agrees(reduce, (x,))).kernels == 2


def test_a_long_window_over_a_transposed_image_reads_a_copy():
    x, w = torch.randn(2, 50, 16), torch.randn(8, 16, 12) / 14
    compiled = assert_agrees(lambda x, w: F.conv1d(x.mT, w).sum(1), (x, w), rtol=1e-4, atol=1e-4)
    assert lw.explain(compiled).kernels == 3


def repeated(x):
    return x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)


def overwritten_once_repeated(x):
    copy = repeated(x)
    x.zero_()
    return copy


@pytest.mark.parametrize(
    ("key", "value", "more_kernels"),
    [
        (repeated, repeated, 0),
        (lambda x: x.repeat_interleave(3, 1), repeated, 0),
        (lambda x: x.repeat(1, 3, 1, 1), repeated, 2),
        (overwritten_once_repeated, repeated, 3),
    ],
    ids=["expanded", "interleaved", "tiled", "overwritten"],
)
def test_repeated_heads_are_not_copied_for_attention(key, value, more_kernels):
    arguments = torch.randn(2, 6, 3, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)
    fast = assert_agrees(lambda q, k, v: F.scaled_dot_product_attention(q, key(k), value(v)), arguments)
    grouped = assert_agrees(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True), arguments)
    assert lw.explain(fast).kernels == lw.explain(grouped).kernels + more_kernels


def test_a_long_chain_is_cut_into_kernels():
    def chain(x):
        for step in range(300):
            x = (x + step).neg()
        return x

    assert 2 < lw.explain(assert_agrees(chain, (X,))).kernels < 20


def graph_reading_after_a_write():
    b = Builder()
    (x,) = b.append(nodes.Input(0), (), Array(torch.float32, (4,), (1,)))
    b.scatter(x, b.broadcast(b.cast(1, torch.float32), (2,)), lambda i: (2 * i,))
    x.apply("exp")
    b.append(nodes.Return(()), ())
    return nodes.Graph(b.nodes)


def test_the_verifier_refuses_a_read_of_what_was_overwritten():
    with pytest.raises(InvalidGraphError, match=r"after a pass: .* overwritten: %4: float32\[4\] = Elementwise\(%0"):
        verify(graph_reading_after_a_write(), "a pass")


def test_the_printer():
    assert "%3: float32[4] strides [1] = Scatter(%0, %2, index=(2 * i0,), combine=None)" in format_graph(
        graph_reading_after_a_write()
    )
