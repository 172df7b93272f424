"""Generated C against eager, on every instruction set that this CPU has. Odd sizes reach each vector loop's tail."""

import math
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lampwork as lw
from tests.agreement import assert_agrees

SPECIAL = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 1e-40, -3e38, 88.8, -104.0, 1e9, 0.5, -1.0, 2.5])


class Network(nn.Module):
    """Every kind of kernel, and the epilogues that models depend on."""

    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(
            *(nn.Conv2d(3, 18, 3, padding=1), nn.BatchNorm2d(18), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)),
            *(nn.Conv2d(18, 18, 3, padding=2, dilation=2, groups=18), nn.GroupNorm(3, 18), nn.SiLU()),
            *(nn.Upsample(scale_factor=2.0), nn.Conv2d(18, 24, 3, stride=2, groups=2), nn.AvgPool2d(2)),
        )
        self.sound, self.embed = nn.Conv1d(24, 24, 5, padding=2), nn.Embedding(50, 24)
        self.norm, self.project, self.out = nn.LayerNorm(24), nn.Linear(24, 48), nn.Linear(24, 7)
        self.image[1].running_mean.normal_()
        self.eval()

    def forward(self, image, ids):
        x = torch.cat([self.sound(self.image(image).flatten(2)).mT, self.embed(ids)], 1)
        query, key, value = (
            part.unflatten(-1, (-1, 6)).transpose(1, 2) for part in self.project(self.norm(x)).split([24, 12, 12], -1)
        )
        visible = F.pad(ids > 9, (x.shape[1] - ids.shape[1], 0), value=True)[:, None, None]
        attended = F.scaled_dot_product_attention(query, key, value, visible, enable_gqa=True)
        return self.out(F.gelu(x + attended.transpose(1, 2).flatten(2))).softmax(-1)


def inputs(batch, height, width, length):
    return torch.randn(batch, 3, height, width), torch.randint(50, (batch, length))


@pytest.mark.usefixtures("each_target")
@torch.no_grad()
def test_network():
    assert_agrees(Network(), inputs(3, 21, 37, 11))


@torch.no_grad()
def test_one_program_serves_every_size():
    with lw.counters.expect(graphs=1):
        assert_agrees(Network(), inputs(2, 24, 24, 5), inputs(3, 17, 45, 33), inputs(5, 30, 13, 2), dynamic=True)


@pytest.mark.skipif(not shutil.which("clang"), reason="clang is not installed")
@torch.no_grad()
def test_clang_builds_it():
    assert_agrees(Network(), inputs(1, 13, 15, 3), cc="clang")


@pytest.mark.usefixtures("each_target")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_special_values(dtype):
    def function(x, y):
        unary = [getattr(torch, name)(x) for name in ("exp", "log", "tanh", "sigmoid", "erf", "sqrt", "round", "sin")]
        exact = [x.relu(), -x, x * 0, x + 0, x.abs(), x / y, x.clamp(-1, 1), x.copysign(y), x.sign(), x.floor()]
        return unary, exact, [part.signbit() | part.isnan() for part in exact], x.maximum(y), x < y, x != y

    x = SPECIAL.to(dtype)
    assert_agrees(function, (x.repeat(len(x)), x.repeat_interleave(len(x))))


@pytest.mark.usefixtures("each_target")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16, torch.bool])
def test_reductions_along_and_across_memory(dtype):
    def function(x):
        return [
            [f(x, d) for f in (torch.sum, torch.amax, torch.amin, torch.any, torch.all, torch.cumsum)]
            for d in (0, 1, 2)
        ]

    assert_agrees(function, (torch.randint(-3, 60, (5, 19, 37)).to(dtype),))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_half_precision_is_as_close_to_the_truth_as_eager(dtype):
    network, (image, ids) = Network().to(dtype), inputs(2, 21, 37, 11)
    image = image.to(dtype)
    compiled, eager = lw.compile(network, fullgraph=True, strict=True)(image, ids), network(image, ids)
    truth = network.double()(image.double(), ids)
    assert compiled.dtype == dtype
    assert (compiled - truth).norm() <= 1.2 * (eager - truth).norm()


@torch.no_grad()
def test_autocast_outside_and_inside():
    def function(x, w):
        with torch.autocast("cpu", enabled=False):
            exact = x @ w
        return exact, torch.einsum("ij,jk->ik", x, w), F.linear(x, w).softmax(-1), F.mse_loss(x @ w, x)

    with torch.autocast("cpu", torch.bfloat16):
        assert_agrees(function, (torch.randint(-3, 4, (5, 9)) / 2, torch.randint(-3, 4, (9, 9)) / 2))


@torch.no_grad()
def test_equal_inputs_give_equal_bits():
    network, arguments = lw.compile(Network(), strict=True), inputs(4, 64, 64, 50)
    first = network(*arguments)
    assert all(torch.equal(network(*arguments), first) for _ in range(10))


def test_a_value_equals_its_own_maximum():
    """It is computed once for the maximum and once for the comparison, and must have the same bits both times."""

    def function(x):
        y = x.exp()
        return (y == y.amax(1, keepdim=True)).sum(1), y[:, 3] == y.T[3].contiguous()

    assert_agrees(function, (torch.randn(40, 37),))


@pytest.mark.parametrize("k", [1, 50, 128, 129])
def test_top_k(k):
    x = torch.randperm(3 * 1001).view(3, 1001).float()
    x[1, 7] = math.nan
    assert_agrees(lambda x: (x.topk(k), x.T.topk(k, 0, largest=False)), (x,))


def test_users_text_stays_a_comment():
    def function(x):
        return x + len("*/ #error \\ ??/ é /*")

    assert "#error" in lw.explain(assert_agrees(function, (torch.ones(3),))).source


def test_projections_that_follow_each_other_read_their_own_inputs():
    """A packed input is kept for the next product, and the arena puts later values at its address."""

    def function(x, weights):
        for _ in range(3):
            x = x.tanh()
            projections = [
                x @ weights[0].T,
                x @ weights[1, :70].T,
                x[:, :96] @ weights[2, :, :96].T,
                x[8:] @ weights[0].T,
            ]
            x = (projections[0] + projections[2]).softmax(1) * projections[1].sum() + projections[3].sum(0)
        return x

    assert_agrees(function, (torch.randn(32, 192), torch.randn(3, 192, 192) / 40))


@pytest.mark.parametrize(
    ("shape", "weight", "margins", "settings"),
    [
        ((2, 32, 19, 22), (32, 32, 3, 3), (0, 2, 1, 3), {}),
        ((2, 9, 14, 11), (9, 1, 3, 3), (0, 1, 0, 1), {"stride": 2, "groups": 9}),
        ((2, 5, 6, 7), (4, 5, 1, 1), (0, 3, 1, 0), {"padding": 1}),
        ((2, 5, 6, 7), (4, 5, 1, 1), (0, 0, 0, 2), {}),
        ((3, 6, 50), (7, 6, 4), (6, 0), {"dilation": 2}),
        ((1, 3, 4, 5, 6), (2, 3, 2, 2, 2), (1, 0, 0, 1, 0, 4), {}),
    ],
)
def test_a_convolution_takes_in_the_zeros_that_pad_its_image(shape, weight, margins, settings):
    convolve = getattr(torch.nn.functional, f"conv{len(shape) - 2}d")

    def function(x, weight, fill=0.0):
        return convolve(torch.nn.functional.pad(x, margins, value=fill), weight, **settings)

    def changed_meanwhile(x, weight):
        padded = torch.nn.functional.pad(x, margins)
        x.zero_()
        return convolve(padded, weight, **settings)

    inputs = torch.randn(shape), torch.randn(weight) / 10
    assert lw.explain(assert_agrees(function, inputs)).kernels == 1
    if len(shape) == 3:
        assert_agrees(function, (*inputs, 0.5))
        assert_agrees(changed_meanwhile, inputs)
