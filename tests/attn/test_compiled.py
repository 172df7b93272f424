"""The operators under each tracer. `test_attention_backends.py` has their results on every backend."""

import io
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lampwork as lw
from lampwork.attn.problem import Problem
from lampwork.dispatch.backends import native as compiler
from lampwork.ir.interpreter import interpret
from lampwork.lowering.attention_operators import ATTENTION, ATTENTION_BACKWARD
from tests.attn import oracle

TABLE = torch.tensor([[3, 1, -1], [0, 2, 4]], dtype=torch.int32)
CASES = {
    "plain": ((2, 5, 9), {}),
    "causal": ((1, 20, 20), {"causal": True}),
    "window and cap": ((2, 20, 33), {"causal": "bottom_right", "window": (4, None), "softcap": 2.0, "scale": 0.4}),
    "blind queries": ((1, 20, 7), {"causal": "bottom_right"}),
    "boolean mask": ((2, 5, 9), {"mask": torch.arange(45).view(5, 9) % 4 > 0}),
    "learned mask": ((2, 5, 9), {"mask": torch.arange(36.0).view(4, 1, 9).sin().requires_grad_()}),
    "packed": ((1, 20, 30), {"varlen": lw.Varlen.from_lengths([7, 0, 2, 9], [3, 5, 0, 22]), "causal": "top_left"}),
    "key lengths": ((2, 5, 9), {"key_lengths": torch.tensor([9, 3], dtype=torch.int32)}),
}


def operands(batch, queries, keys, grad=True):
    shapes = [(batch, queries, 4, 16), (batch, keys, 2, 16), (batch, keys, 2, 8)]
    return [torch.randn(shape, requires_grad=grad) for shape in shapes]


def with_gradients(function, tensors, options):
    results = function(*tensors, **options)
    mask = options.get("mask")
    inputs = [*tensors, *([mask] if mask is not None and mask.requires_grad else [])]
    grads = [torch.arange(x.numel()).cos().view(x.shape).to(x.dtype) for x in results]
    return [x.float() for x in (*results, *torch.autograd.grad(results, inputs, grads))]


def attend(*tensors, **options):
    return lw.attention(*tensors, **options, return_lse=True)


def strictly(function, **options):
    return lw.compile(function, fullgraph=True, strict=True, **options)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", CASES)
def test_compiled_attention_is_the_native_kernel(name):
    sizes, options = CASES[name]
    tensors, fast = operands(*sizes), strictly(attend, dynamic=list(CASES).index(name) % 2 == 1)
    expected = with_gradients(oracle.attention, tensors, options)
    assert_close(with_gradients(attend, tensors, options), expected)
    assert_close(with_gradients(fast, tensors, options), expected)
    assert "lw_attention(" in lw.explain(fast).source
    assert lw.explain(fast).notes == []


@pytest.mark.parametrize("name", ["window and cap", "learned mask", "packed"])
def test_the_interpreter_agrees(name, monkeypatch):
    def interpreted(self, lowered):
        return lambda *arguments: interpret(lowered.graph, arguments)

    monkeypatch.setattr(compiler.NativeBackend, "build", interpreted)
    sizes, options = CASES[name]
    tensors = operands(*sizes)
    assert_close(with_gradients(strictly(attend), tensors, options), with_gradients(attend, tensors, options))


def test_pages_compile_and_have_no_gradient():
    query, (_, key, value) = operands(2, 1, 1)[0], operands(5, 1, 4)
    options = {"block_table": TABLE, "key_lengths": torch.tensor([6, 11]), "causal": "bottom_right"}
    expected = [x.float() for x in oracle.attention(query, key, value, **options)]
    for function in (attend, strictly(attend)):
        results = function(query, key, value, **options)
        assert_close(list(results), expected)
        with pytest.raises(RuntimeError, match="paged"):
            results[0].sum().backward()


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((13,), {"window": 4, "stride": 2, "causal": True}),
        ((9, 12), {"window": (3, 5), "dilation": (2, 1)}),
        ((4, 5, 6), {"window": 3, "causal": (True, False, False), "scale": 0.5}),
    ],
)
def test_neighborhoods(sizes, options):
    tensors = [torch.randn(2, *sizes, 2, 8, requires_grad=True) for _ in range(3)]

    def outcome(function):
        return with_gradients(lambda *x, **named: [function(*x, **named)], tensors, options)

    expected = outcome(oracle.neighborhood_attention)
    assert_close(outcome(lw.neighborhood_attention), expected)
    assert_close(outcome(strictly(lw.neighborhood_attention, dynamic=len(sizes) == 2)), expected)


@pytest.mark.parametrize("compiles", [False, True])
def test_merging_equals_attending_to_all_the_keys(compiles):
    def in_parts(query, key, value, mask):
        parts = [attend(query, key[:, some], value[:, some], mask=mask[:, some]) for some in (slice(4), slice(4, None))]
        return lw.merge_attention(*zip(*parts, strict=True))

    mask = torch.rand(5, 9) < 0.7
    mask[0], mask[1, :4] = False, False
    tensors, options = operands(2, 5, 9), {"mask": mask}
    found = with_gradients(strictly(in_parts) if compiles else in_parts, tensors, options)
    assert_close(found, with_gradients(oracle.attention, tensors, options))
    assert (found[1][:, 0] == -math.inf).all()


def as_problem(tensors, options):
    """What `lw.attention` hands to the operator."""

    class Listener(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if function is ATTENTION:
                self.problem = Problem(*arguments)
            return function(*arguments, **keywords or {})

    with Listener() as listener:
        lw.attention(*tensors, **options)
    return listener.problem


@pytest.mark.parametrize("name", ["window and cap", "learned mask", "packed"])
def test_opcheck(name):
    sizes, options = CASES[name]
    problem = as_problem(operands(*sizes), options)
    assert set(torch.library.opcheck(ATTENTION, tuple(problem)).values()) == {"SUCCESS"}
    problem = [x.detach() if isinstance(x, torch.Tensor) else x for x in problem]
    results = ATTENTION(*problem)
    upstream = (*results, *map(torch.randn_like, results), name == "learned mask")
    assert set(torch.library.opcheck(ATTENTION_BACKWARD, (*upstream, *problem)).values()) == {"SUCCESS"}


class Attend(nn.Module):
    def forward(self, x, **options):
        return lw.attention(x * 2, x, x + 1, **options)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    x, options = torch.randn(1, 12, 2, 8), {"causal": "top_left", "window": (3, 0)}
    exported = torch.export.export(Attend(), (x,), options | {"varlen": lw.Varlen.from_lengths([5, 7])}, strict=strict)
    assert ATTENTION in [node.target for node in exported.graph.nodes]
    exported.example_inputs = None  # they would be pickled
    torch.export.save(exported, stored := io.BytesIO())
    options["varlen"] = lw.Varlen.from_lengths([11, 1])
    for program in (exported, torch.export.load(stored)):
        assert_close(program.module()(x, **options), Attend()(x, **options))


@pytest.mark.parametrize("compiler", ["lampwork", "torch"])
def test_new_offsets_and_maxima_need_no_new_graph(compiler):
    graphs = []

    def counting(graph, examples):
        graphs.append(graph)
        return graph.forward

    model, x = Attend(), torch.randn(1, 40, 2, 8)
    fast = strictly(model) if compiler == "lampwork" else torch.compile(model, fullgraph=True, backend=counting)
    packings = [lw.Varlen.from_lengths(lengths) for lengths in ([10, 30], [39, 1], [0, 5, 5, 20], [40], [1] * 40)]
    offsets = torch.tensor([0, 8, 40], dtype=torch.int32)
    for varlen in (*packings, lw.Varlen(offsets, offsets, 32, 1000)):
        assert_close(fast(x, varlen=varlen, causal=True), model(x, varlen=varlen, causal=True))
    assert (lw.explain(fast).graphs if compiler == "lampwork" else len(graphs)) == 1


def test_a_packing_made_inside_the_graph():
    def function(x, lengths):
        return lw.attention(x, x, x, varlen=lw.Varlen.from_lengths(lengths))

    x, fast = torch.randn(1, 12, 2, 8), strictly(function)
    with lw.counters.expect(graphs=1):
        for lengths in torch.tensor([[5, 7], [12, 0], [2, 3]]):
            assert_close(fast(x, lengths), function(x, lengths))


def test_one_graph_for_all_lengths():
    fast = strictly(attend, dynamic=True)
    with lw.counters.expect(graphs=1):
        for sizes in [(2, 5, 9), (3, 70, 70), (2, 30, 4)]:
            tensors = operands(*sizes, grad=False)
            assert_close(fast(*tensors, causal="bottom_right"), attend(*tensors, causal="bottom_right"))


def test_autocast_lowers_the_precision():
    query, key, value = operands(1, 5, 9, grad=False)
    expected = lw.attention(query.bfloat16(), key.bfloat16(), value.bfloat16())
    with torch.autocast("cpu"):
        for function in (lw.attention, strictly(lw.attention)):
            assert_close(function(query, key, value.bfloat16()), expected)


def test_a_second_derivative_is_refused():
    tensors = operands(1, 5, 9)
    (grad,) = torch.autograd.grad(lw.attention(*tensors).sum(), tensors[0], create_graph=True)
    with pytest.raises(lw.UnsupportedError, match="reference"):
        grad.sum().backward()
    wide = [x.detach()[:, :3, ..., :2].double().requires_grad_() for x in tensors]
    assert torch.autograd.gradgradcheck(lambda *x: lw.attention(*x, causal=True, backend="reference"), wide)
