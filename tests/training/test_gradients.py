import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lampwork as lw
from lampwork.support.trees import leaves
from tests.agreement import assert_same, outcomes
from tests.lowering.cases import CASES


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(23, 32, padding_idx=0), nn.Linear(32, 23)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(32, 4, 50, p, "gelu", batch_first=True) for p in (0, 0.1)
        )

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x).transpose(1, 2)

    @staticmethod
    def batch():
        ids = torch.randint(23, (3, 11))
        return ids, ids.roll(1, 1)


class ConvNet(nn.Sequential):
    def __init__(self):
        super().__init__(
            *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU(), nn.MaxPool2d(3, 2, 1)),
            *(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Conv2d(8, 12, 3, stride=2), nn.GroupNorm(3, 12), nn.Tanh()),
            *(nn.Upsample(scale_factor=2.0), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(2), nn.Flatten()),
            *(nn.Dropout(0.2), nn.Linear(48, 5)),
        )

    @staticmethod
    def batch():
        return torch.randn(4, 3, 17, 19), torch.randint(5, (4,))


def losses_over(steps, model, call):
    torch.manual_seed(1)
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9), []
    for _ in range(steps):
        optimiser.zero_grad()
        loss = call(*model.batch())
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("kind", [Transformer, ConvNet])
def test_follows_eagers_loss(kind):
    model = kind()
    next(model.parameters()).requires_grad_(kind is Transformer)
    twin = copy.deepcopy(model)
    step = lw.compile(lambda x, y: F.cross_entropy(twin(x), y), fullgraph=True, strict=True)
    with lw.counters.expect(graphs=1, fallback_ops=0):
        losses = losses_over(50, twin, step)
    torch.testing.assert_close(
        losses, losses_over(50, model, lambda x, y: F.cross_entropy(model(x), y)), rtol=1e-4, atol=0
    )
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)


def with_gradients(name, compile):
    """Each float argument keeps its memory, and so its overlap, but gains a history, so that it may be written."""
    function, calls = CASES[name]()
    function, found = compile(function), []
    for arguments in calls:
        floats = list(dict.fromkeys(x for x in arguments if isinstance(x, torch.Tensor) and x.is_floating_point()))
        nudges = [torch.zeros_like(x, requires_grad=True) for x in floats]
        tracked = {x: x.detach().add_(nudge) for x, nudge in zip(floats, nudges, strict=True)}
        arguments = [tracked.get(x, x) if isinstance(x, torch.Tensor) else x for x in arguments]
        histories = {x: x.grad_fn for x in tracked.values()}
        (result,) = outcomes(function, [arguments])
        written = [x for x, history in histories.items() if x.grad_fn is not history]
        tensors = [x for x in leaves((result, written)) if isinstance(x, torch.Tensor) and x.requires_grad]
        total = sum((x * torch.linspace(1, 2, x.numel()).view(x.shape)).sum() for x in tensors)
        (gradients,) = outcomes(torch.autograd.grad, [(total, nudges)]) if nudges else [()]
        found.append((result, [x.contiguous() if isinstance(x, torch.Tensor) else x for x in leaves(gradients)]))
    return found, calls


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, build in CASES.items()
        if any(isinstance(x, torch.Tensor) and x.is_floating_point() for x in build()[1][0])
    ],
)
def test_case_with_gradients(name):
    expected = with_gradients(name, lambda function: function)
    actual = with_gradients(name, lw.compile(strict="custom_op" not in name, on_limit="error"))
    if name == "spread_of_data_far_from_zero":
        # The gradient holds `x - mean`, and a mean near 60,000 is only good to 1/256. Float64 is the judge.
        for (_, got), (_, wanted), (x,) in zip(actual[0], expected[0], expected[1], strict=True):
            exact = x.detach().double().requires_grad_()
            sum((y * torch.linspace(1, 2, 3)).sum() for y in CASES[name]()[0](exact)).backward()
            assert (got.pop() - exact.grad).abs().max() <= 2 * (wanted.pop() - exact.grad).abs().max()
    assert_same(actual, expected)


def gradient_of(function, x):
    x = x.clone().requires_grad_()
    torch.manual_seed(3)
    function(x).square().sum().backward()
    return x.grad


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(context, grad):
        return grad * (context.saved_tensors[0].abs() < 1)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, grad):
        return -grad


@pytest.mark.parametrize(
    "function",
    [
        lambda x: Clipped.apply(x * 2) + x,
        lambda x: checkpoint(lambda y: (y @ y.T).sin(), x, use_reentrant=False).tanh(),
        lambda x: checkpoint(lambda y: F.dropout(y.exp(), 0.5), x, use_reentrant=False).tanh(),
        lambda x: x[x > 0] * 3,
        lambda x: Reversed.apply(x),
    ],
    ids=["autograd.Function", "checkpoint", "checkpoint with dropout", "mask", "view from a Function"],
)
def test_gradient_through(function):
    x, compiled = torch.randn(5, 7), lw.compile(function, fullgraph=True, strict=True)
    torch.testing.assert_close(gradient_of(compiled, x), gradient_of(function, x))
    with torch.no_grad():
        assert_same(outcomes(compiled, [(x,)]), outcomes(function, [(x,)]))


def test_retained_graph_runs_backward_twice():
    x = torch.randn(9, requires_grad=True)
    y = lw.compile(lambda x: (x * 2).exp().sin().sum(), strict=True)(x)
    y.backward(retain_graph=True)
    y.backward()
    torch.testing.assert_close(x.grad, 4 * (x * 2).exp() * (x * 2).exp().cos())


def test_write_by_a_program_spoils_a_saved_tensor():
    x, weight = torch.randn(5), torch.randn(5, requires_grad=True)
    y = (x * weight).sum()
    lw.compile(lambda x: x.mul_(2), strict=True)(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_a_saved_result_whose_fake_kernel_has_other_strides():
    def function(exponent):
        return torch.ldexp(base, exponent.T)

    base, exponent = torch.randn(5, 1, 10).permute(2, 1, 0), torch.randn(5, 10)
    torch.testing.assert_close(gradient_of(lw.compile(function), exponent), gradient_of(function, exponent))
