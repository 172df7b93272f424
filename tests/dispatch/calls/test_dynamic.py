"""Sizes and numbers that vary."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lampwork as lw


def graphs_for(function, calls, **keywords):
    """Checks each call against eager. A tuple of ints stands for a tensor of that shape."""
    fast = lw.compile(function, fullgraph=True, **keywords)
    for call in calls:
        arguments = [torch.randn(one) if isinstance(one, tuple) else one for one in call]
        assert_close(fast(*arguments), function(*arguments))
    assert lw.explain(fast).notes == []
    return lw.explain(fast).graphs


@pytest.mark.parametrize(
    ("dynamic", "graphs"),
    [(False, 5), (None, 3), (True, 1), ({"x": 0}, 2), ({"x": -1}, 2), ({"x": (0, -1)}, 1)],
)
def test_each_form_of_dynamic(dynamic, graphs):
    shapes = [(4, 4), (5, 4), (6, 4), (6, 7), (2, 3)]
    assert graphs_for(lambda x: x.sum(1) * x.shape[1], [[shape] for shape in shapes], dynamic=dynamic) == graphs


@pytest.mark.parametrize("dynamic", [True, {"x": 0, "y": 0}])
def test_equal_sizes_stay_independent(dynamic):
    assert graphs_for(lambda x, y: x[:, None] * y, [[(3,), (3,)], [(4,), (5,)]], dynamic=dynamic) == 1


def test_a_name_covers_keywords_and_containers():
    fast = lw.compile(lambda xs, *, y: xs[0].sum() + xs[1].sum() + y.sum(), dynamic={"xs": 0, "y": 0})
    with lw.counters.expect(graphs=1):
        for n in (2, 3, 4):
            assert fast([torch.ones(n), torch.ones(n + 1)], y=torch.ones(2 * n)) == 4 * n + 1


def test_a_name_is_one_of_forwards_arguments():
    assert graphs_for(nn.Linear(3, 2), [[(n, 3)] for n in (2, 5, 1)], dynamic={"input": 0}) == 1


def test_the_callers_tensor_is_not_marked():
    x = torch.ones(3)
    lw.compile(lambda x: x + 1, dynamic={"x": 0})(x)
    assert vars(x) == {}


@pytest.mark.parametrize("sizes", [(1, 2, 32), (32, 2, 1)])
def test_one_is_a_size_like_any_other(sizes):
    assert graphs_for(lambda x: (x @ x.t()).softmax(-1), [[(n, 3)] for n in sizes], dynamic={"x": 0}) == 1


@pytest.mark.parametrize("sizes", [(1, 3, 0, 2), (3, 0, 1, 2), (0, 1, 3, 2)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.squeeze(),
        lambda x: x.squeeze(0) * x.squeeze(0).ndim,
        lambda x: torch.squeeze(input=x + 1, dim=(0,)),
        lambda x: (x + 1).squeeze_(0),
        lambda x: torch.cat([x, x]).reshape(-1).sum(0),
        lambda x: x + torch.ones(4, 1, 3),
    ],
)
def test_sizes_of_zero_and_one_keep_their_meaning(function, sizes):
    assert graphs_for(function, [[(n, 3)] for n in sizes], dynamic={"x": 0}) <= 3


@pytest.mark.parametrize("sizes", [(1, 3), (3, 1)])
@pytest.mark.parametrize(
    "function", [lambda x: x.t().reshape(-1), lambda x: x.t().contiguous(), lambda x: x.t().flatten().add_(1) * 2]
)
def test_what_copies_at_other_sizes_is_a_view_at_a_size_of_one(function, sizes):
    fast = lw.compile(function, dynamic=True)
    for size in sizes:
        ours, eagers = torch.ones(size, 3), torch.ones(size, 3)
        fast(ours).mul_(3), function(eagers).mul_(3)
        assert_close(ours, eagers)


@pytest.mark.parametrize("first", [(4, 4), (1, 4), (1, 1)])
def test_a_size_of_one_broadcasts(first):
    pairs = [first, (5, 5), (1, 3), (3, 1), (1, 1)]
    assert graphs_for(lambda x, y: x + y, [[(m,), (n,)] for m, n in pairs], dynamic=True) <= 3


@pytest.mark.usefixtures("each_interpreter")
def test_a_branch_on_sizes_is_guarded():
    def function(x):
        return x + 1 if x.shape[0] % 2 == 0 and max(x.shape[0] // 2, 3) > 3 else x - 1

    assert graphs_for(function, [[(n,)] for n in (8, 10, 3, 5, 4, 6, 12)], dynamic=True) == 3


@pytest.mark.parametrize(("dynamic", "graphs"), [({"x": 0}, 1), (True, 1), (None, 3)])
def test_views_of_different_tensors_share_a_graph(dynamic, graphs):
    pool = torch.randn(20, 3)
    assert (
        graphs_for(
            lambda x: x * 2, [[pool[:4]], [pool[:9][3:]], [torch.ones(21).view(7, 3)], [(50, 3)]], dynamic=dynamic
        )
        == graphs
    )


@pytest.mark.parametrize(("dynamic", "graphs"), [(None, 2), (True, 1)])
@pytest.mark.parametrize("numbers", [(2, 3, 7, 0, 1, -4), (0.3, 1.25, 2.5, -0.05, 7.0)])
def test_a_changing_number_becomes_an_argument(numbers, dynamic, graphs):
    assert graphs_for(lambda x, k: x * k + k, [[(3,), k] for k in numbers], dynamic=dynamic) == graphs


def test_a_float_that_an_operator_needs_to_know_is_guarded():
    calls = [[(4, 9), eps] for eps in (0.3, 1.25, 2.5, 1.25)]
    assert graphs_for(lambda x, eps: F.layer_norm(x, (9,), eps=eps) + (1 if eps > 2 else 0), calls) <= 3


def test_dynamic_leaves_weights_and_attributes_static():
    seen = []

    def backend(graph, example_inputs):
        seen.extend(node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder"))
        return graph

    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4))
    lw.compile(model, dynamic=True, backend=backend)(torch.ones(2, 3))
    shapes = sorted(tuple(one.shape) for one in seen if isinstance(one, nn.Parameter))
    assert shapes == [(4,), (4,), (4,), (4, 3)]
    assert sum(isinstance(one, torch.Tensor) for one in seen) == 5


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("function", [lambda x: x[x > 0] * 2, lambda x: x.nonzero() + 1, lambda x: x * x.max().item()])
def test_sizes_and_numbers_from_data_stay_in_the_graph(function, fullgraph):
    fast = lw.compile(function, fullgraph=fullgraph)
    with lw.counters.expect(graphs=1):
        for x in (torch.tensor([1.0, 0.0, 2.0]), torch.tensor([0.0, 0.0, 5.0])):
            assert_close(fast(x), function(x))
    assert lw.explain(fast).graph_breaks == []


def test_each_function_has_its_own_history_and_reset_forgets_it():
    def function(x):
        return x + 1

    calls = [[(n,)] for n in (2, 3, 4)]
    assert graphs_for(function, calls) == graphs_for(function, calls) == 2
    fast = lw.compile(function)
    for _ in range(2):
        with lw.counters.expect(graphs=2):
            for n in (2, 3, 4):
                fast(torch.ones(n))
        lw.reset()
        assert lw.explain(fast).graphs == 0


@pytest.mark.parametrize(
    ("dynamic", "message"),
    [
        ("x", "dynamic must be None, True, False or a dict"),
        ({"maks": 0}, "'maks', which is not an argument; did you mean 'mask'"),
        ({"x": "0"}, "must be a dimension"),
        ({"x": 2}, r"dimension 2 of 'x', whose shape is \(2, 3\)"),
        ({"mask": 0}, "'mask', which is 1 and not a tensor"),
    ],
)
def test_bad_dynamic(dynamic, message):
    with pytest.raises(ValueError, match=message):
        lw.compile(lambda x, mask: x * mask, dynamic=dynamic)(torch.ones(2, 3), 1)
