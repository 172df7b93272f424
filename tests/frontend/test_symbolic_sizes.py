"""Arithmetic on symbolic sizes: its normal form, and its budget."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.testing import assert_close

import lampwork as lw
from lampwork.frontend.aten.size_arithmetic import Budget, quick_arithmetic
from lampwork.frontend.dynamo import dynamic_sizes

STEPS = (
    lambda x, y, k: x + y,
    lambda x, y, k: x - y * k,
    lambda x, y, k: k - x,
    lambda x, y, k: x * k,
    lambda x, y, k: x * y,
    lambda x, y, k: x // k,
    lambda x, y, k: x % k,
    lambda x, y, k: x + (k - x % k) % k,
    lambda x, y, k: math.ceil(x / k),
    lambda x, y, k: math.floor(x / k),
    lambda x, y, k: torch.sym_max(k - x % 3, y % 2),
    lambda x, y, k: torch.sym_min(x, y),
)


def symbols(*hints):
    shape_env = ShapeEnv()
    made = [shape_env.create_symbol(n, ConstantSource(f"n{n}"), DimDynamic.DYNAMIC) for n in hints]
    return made, [shape_env.create_symintnode(symbol, hint=n) for symbol, n in zip(made, hints, strict=True)]


@pytest.mark.parametrize("seed", range(4))
def test_random_arithmetic_has_pythons_values_at_every_size(seed):
    def run(values):
        values = list(values)
        for step, (first, second), constant in program:
            values.append(step(values[-first], values[-second], constant))
        return values

    choose = random.Random(seed)
    for _ in range(25):
        program = [(choose.choice(STEPS), choose.sample([1, 2], 2), choose.randint(1, 8)) for _ in range(5)]
        names, sizes = symbols(37, 52)
        with quick_arithmetic(Budget()):
            results = [x if type(x) is int else x.node.expr for x in run(sizes)]
        for values in ([choose.randint(2, 99) for _ in names] for _ in range(6)):
            given = dict(zip(names, values, strict=True))
            assert [x if type(x) is int else int(x.xreplace(given)) for x in results] == run(values), results


def test_windows_and_same_padding_stay_small():
    (name,), (size,) = symbols(224)
    with quick_arithmetic(Budget()):
        padded = size + (7 - size % 7) % 7
        assert str(padded) == f"7*((({name} + 6)//7))"
        assert str(padded * padded * 96 // (padded // 7 * 49)) == f"96*((({name} + 6)//7))"
        for _ in range(5):
            padding = torch.sym_max((math.ceil(size / 2) - 1) * 2 + 5 - size, 0)
            size = (size + padding // 2 + (padding - padding // 2) - 5) // 2 + 1
        assert str(size) == f"(({name} + 31)//32)"


def windows(x):
    x = F.pad(x, (0, -x.shape[1] % 4))
    return x.view(len(x), -1, 4).softmax(-1).flatten(1)


def windows_after_a_break(x):
    torch._dynamo.graph_break()
    return windows(x)


@pytest.mark.parametrize("function", [windows, windows_after_a_break])
@pytest.mark.parametrize(("budget", "graphs"), [(dynamic_sizes.BUDGET, 2), (100, 3)])
def test_past_its_budget_each_size_is_compiled_statically(monkeypatch, capfd, function, budget, graphs):
    monkeypatch.setattr(dynamic_sizes, "BUDGET", budget)
    fast = lw.compile(function, cache=False)
    for width in (9, 14, 19, 14):
        assert_close(fast(x := torch.randn(2, width)), function(x))
    assert lw.explain(fast).graphs == graphs
    assert ("has a static graph for each size" in str(lw.explain(fast))) == (graphs == 3)
    assert capfd.readouterr().err == ""


def test_a_backend_may_work_on_sizes_for_as_long_as_it_likes(monkeypatch):
    def backend(graph, inputs):
        for size in (one for one in inputs if isinstance(one, torch.SymInt)):
            assert all(size * size + n > n for n in range(200))
        return graph

    monkeypatch.setattr(dynamic_sizes, "BUDGET", 200)
    fast = lw.compile(torch.sin, backend=backend)
    for width in (9, 14, 19):
        fast(torch.ones(width))
    assert lw.explain(fast).graphs == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [part * 2 for part in torch.tensor_split(x, x[0, :2].long())],
        lambda x: (x + 1).unique_consecutive(dim=-1) * 2,
        lambda x: torch.unique_consecutive(x + 1, True, True, -2),
    ],
)
def test_operators_whose_sizes_torch_traces_wrongly(function):
    x = torch.tensor([[1.0, 2, 2], [1, 2, 2], [0, 3, 3]])
    assert_close(lw.compile(function)(x), function(x))
