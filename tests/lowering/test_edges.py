"""What only shows over several calls, or in what the caller does with a result."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lampwork as lw
from tests.agreement import assert_agrees, assert_same


def assert_story_agrees(story, **options):
    """`story` takes a stand-in for `lw.compile`, and returns all that is to be compared."""
    torch.manual_seed(0)
    expected = story(lambda function: function)
    torch.manual_seed(0)
    actual = story(lambda function: lw.compile(function, **({"fullgraph": True, "strict": True} | options)))
    assert_same(actual, expected, rtol=1e-4, atol=1e-5)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def state(model):
    return [parameter.grad for parameter in model.parameters()], list(model.buffers())


# ---- sizes and numbers that vary


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.diff(dim=0).roll(2, 0),
        lambda x: x[3:].max(),
        lambda x: F.interpolate(x.T[None], scale_factor=0.6, mode="linear"),
        lambda x: F.interpolate(x.T[None], size=6),
        lambda x: x * (1 / (x.shape[0] - 3)),
    ],
    ids=["roll", "max", "resize by a scale", "resize to a size", "reciprocal"],
)
def test_a_dynamic_size_shrinks_to_nothing(function):
    assert_agrees(function, *[(torch.randn(n, 4),) for n in (7, 3, 1, 0)], dynamic=True, fullgraph=False)


@pytest.mark.parametrize(
    "function",
    [lambda x: x[x > 0].max(), lambda x: tuple(x[x > 0].min(0)), lambda x: (x > 0).nonzero().squeeze() * 2],
    ids=["max", "min along a dimension", "squeeze"],
)
def test_a_mask_keeps_one_element_or_none(function):
    assert_agrees(function, *[(torch.arange(5.0) - n,) for n in (0, 3, 4)], fullgraph=False)


@pytest.mark.parametrize(
    ("function", "numbers"),
    [
        (lambda x, p: x * (p % 2) + p // 2, (0.3, 0.7, 2.5, -1.25)),
        (lambda x, p: x * (1 / p), (0.3, 0.7, 0.0)),
        (lambda x, n: x * (7 // n) + 7 % n, (2, 3, -2, 0)),
    ],
    ids=["remainder of a float", "float divisor", "integer divisor"],
)
def test_python_arithmetic_on_a_number_that_varies(function, numbers):
    assert_agrees(function, *[(torch.randn(5), number) for number in numbers])


def test_a_repeated_write_changes_what_is_read_from_data():
    def function(count, mask):
        seen = []
        for _ in range(3):
            seen += [mask * count.item(), mask.nonzero()]
            count.add_(1)
            mask.logical_not_()
        return seen

    assert_agrees(function, (torch.tensor(1.0), torch.arange(5) > 2))


def test_index_put_broadcasts_sizes_that_vary():
    lengths = [(3, 3, 3), (3, 3, 1), (1, 3, 3), (3, 1, 1), (4, 4, 2)]  # the last raises
    calls = [(torch.randn(5, 4), torch.arange(m), torch.arange(n), torch.randn(k)) for m, n, k in lengths]
    assert_agrees(lambda x, rows, columns, values: x.index_put((rows, columns), values), *calls, dynamic=True)


def test_attention_refuses_fewer_values_than_keys():
    attend = lw.compile(lambda q, k, v: F.scaled_dot_product_attention(q, k, v), dynamic=True)
    query = torch.randn(1, 2, 5, 4)
    attend(query, query + 1, query + 2)
    with pytest.raises(RuntimeError):
        attend(query, query + 1, torch.randn(1, 2, 3, 4))


def test_layouts_that_fake_kernels_get_wrong():
    image = torch.randn(2, 4, 3, 5).contiguous(memory_format=torch.channels_last)
    assert_agrees(lambda x: (x.roll(1, 1), x.roll(1), F.channel_shuffle(x, 2), F.logsigmoid(x)), (image,))


def test_one_hot_checks_its_classes():
    assert_agrees(lambda x: F.one_hot(x, 3), *[(torch.tensor([0, n]),) for n in (2, 3, -1)])


def test_a_running_total_starts_from_positive_zero():
    assert_agrees(lambda x: 1 / x.cumsum(0), (torch.full((3,), -0.0),))


def test_an_explicit_offset_counts_from_the_start_of_the_storage():
    calls = [(torch.arange(9.0)[start : start + 6],) for start in (0, 2)]
    assert_agrees(lambda x: x.as_strided((2,), (1,), 3) * 1, *calls)


# ---- histories


def test_a_float_reaches_backward_as_it_was_read():
    def function(x):
        scale = x.detach().abs().sum()
        return x * scale.item(), scale.mul_(3)

    assert_story_agrees(lambda compile: torch.autograd.grad(compile(function)(x := leaf(5))[0].sum(), x))


def test_a_division_in_a_gradient_formula_does_not_raise():
    def story(compile):
        function = compile(lambda x: x[3:].var(0).sum())
        return [torch.autograd.grad(function(x), x) for x in (leaf(7, 2), leaf(4, 2))]

    with pytest.warns(UserWarning, match="degrees of freedom"):
        assert_story_agrees(story, dynamic=True)


def test_batch_norm_is_called_twice_before_backward():
    def story(compile):
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
        call = compile(model)
        (call(torch.randn(5, 3)).sin().sum() + call(torch.randn(5, 3)).cos().sum()).backward()
        return state(model)

    assert_story_agrees(story)


def test_separate_losses_run_backward_separately():
    def story(compile):
        a, b = leaf(4), leaf(4)
        for loss in compile(lambda a, b: (a.sin().sum(), b.cos().sum()))(a.exp(), b.exp()):
            loss.backward()
        return a.grad, b.grad

    assert_story_agrees(story)


def test_detached_outputs_need_no_gradient():
    with torch.no_grad():
        assert_agrees(lambda x: (x.detach(), x.detach()[1:], x[1:]), (leaf(4),))


@pytest.mark.parametrize("trains", [False, True])
def test_a_write_to_a_returned_view_reaches_the_history_of_its_base(trains):
    def story(compile):
        base, weight = torch.randn(4), leaf(3)
        view, _ = compile(lambda x, y: (x[1:], y * torch.rand(4)))(base, leaf(4).requires_grad_(trains))
        view += weight
        return torch.autograd.grad(base.sin().sum(), weight)

    assert_story_agrees(story)


def test_gradient_of_one_row_of_an_expanded_argument():
    def story(compile):
        rows = leaf(4).expand(3, 4)
        return torch.autograd.grad(compile(lambda x: x[0])(rows).sum(), rows)

    assert_story_agrees(story)


def test_a_sparse_gradient_comes_in():
    def story(compile):
        table = leaf(5, 3)
        F.embedding(torch.tensor([1, 2]), compile(lambda x: x * 2)(table), sparse=True).sum().backward()
        return table.grad.to_dense()

    assert_story_agrees(story)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize(
    "context",
    [
        contextlib.nullcontext,
        torch.autograd.detect_anomaly,
        lambda: torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x),
    ],
    ids=["plain", "anomaly", "hooks that change strides"],
)
def test_what_the_caller_has_set_around_autograd(context):
    def story(compile):
        x, function = leaf(4, 3), compile(lambda x: x.sin())
        with context():
            total = function(x.T).sum() + checkpoint(compile(lambda x: x.exp().cos()), x, use_reentrant=False).sum()
        return torch.autograd.grad(total, x)[0].contiguous()

    assert_story_agrees(story)


def test_batch_norm_inside_a_checkpoint():
    def story(compile):
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh())
        compile(lambda x: checkpoint(model, x, use_reentrant=False).sin().sum())(leaf(5, 3)).backward()
        return state(model)

    assert_story_agrees(story)


# ---- native, where torch would trace something that is not


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimiser_step(foreach):
    def story(compile):
        model = nn.Linear(3, 2)
        step = compile(torch.optim.AdamW(model.parameters(), lr=0.1, foreach=foreach).step)
        for _ in range(3):
            model(torch.randn(4, 3)).square().sum().backward()
            step()
        return list(model.parameters())

    assert_story_agrees(story, fullgraph=False)


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fast_path_of_an_encoder_layer(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 12, 0.0, "gelu" if norm_first else "relu", 1e-5, True, norm_first).eval()
    padding, future = torch.arange(5) >= torch.tensor([[3], [5], [0]]), torch.ones(5, 5, dtype=torch.bool).triu(1)
    masks = [(None, None), (None, padding), (future, None), (future, padding)]
    with torch.no_grad():
        assert_agrees(layer, *[(torch.randn(3, 5, 8), *pair) for pair in masks])


def test_sorting_what_is_also_returned_transposed():
    def function(x):
        doubled = x.t() * 2
        return doubled, doubled.sort(-1).indices

    assert_agrees(function, (torch.randn(5, 7, dtype=torch.float64),))
