"""The kernels of weights' gradients, and the totals that they add to."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lampwork as lw
from lampwork.runtime import heap
from tests.training.checks import close, gradients, on_our_kernels


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(40, 16, padding_idx=3), nn.Parameter(torch.randn(16, 16).T / 4)
        self.convolution = nn.Conv2d(8, 4, 3).to(memory_format=torch.channels_last)

    def forward(self, ids):
        hidden = (self.table(ids) @ self.mix).tanh() @ self.mix.T
        return F.linear(hidden, self.table.weight).sin().mean() + self.convolution(hidden.view(1, 8, 6, -1)).mean()


def spoiled(tensor):
    """Every float becomes NaN."""
    tensor.untyped_storage().fill_(255)
    return tensor


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kernels_add_to_the_gradients_that_weights_have(dtype, monkeypatch):
    allocate = heap.allocate
    monkeypatch.setattr(heap, "allocate", lambda *layout, **named: spoiled(allocate(*layout, **named)))
    model, batches = Tied().to(dtype), torch.randint(8, (3, 2, 9))

    def accumulate(call):
        model.zero_grad()
        call(batches[0]).backward()
        grads = [one.grad for one in model.parameters()]
        for ids in batches[1:]:
            loss, versions = call(ids), [one._version for one in grads]
            with torch.profiler.profile() as profile:
                loss.backward()
            assert all(one._version > old for one, old in zip(grads, versions, strict=True))
        return grads, {event.key for event in profile.key_averages()}

    (ours, operators), (eagers, _) = accumulate(lw.compile(model, strict=True)), accumulate(model)
    torch.testing.assert_close(
        ours, eagers, check_stride=True, **{"rtol": 0.05, "atol": 0.01} if dtype.itemsize == 2 else {}
    )
    assert not operators & {"aten::add_", "aten::copy_", "aten::zero_"}


def test_a_gradient_that_the_backward_pass_reads():
    def run(compile):
        torch.manual_seed(0)
        weight = torch.randn(70, 70, requires_grad=True)
        weight.grad = torch.randn(70, 70)
        compile(lambda x: (x @ weight).sin().sum())(weight.grad).backward()
        return weight.grad

    torch.testing.assert_close(run(lw.compile), run(lambda function: function), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    "update",
    [lambda x, w: x + w @ w, lambda x, w: x.flip(0) + w @ w, lambda x, w: x.T * (w @ w), lambda x, w: (x @ w).tanh()],
)
def test_a_product_that_overwrites_what_its_kernel_reads(update):
    x, w = torch.randn(2, 200, 200) / 10
    expected = update(x, w)
    lw.compile(lambda x: x.copy_(update(x, w)), strict=True)(x)
    close(x, expected)


def test_threads_lose_none_of_each_others_gradients():
    layer, x = nn.Linear(300, 300, bias=False), torch.ones(64, 300)
    fast = lw.compile(lambda: layer(x).sum())
    fast().backward()
    with ThreadPoolExecutor(3) as pool:
        others = [pool.submit(lambda: fast().backward()) for _ in range(60)]
        for _ in range(39):
            fast().backward()
        assert [one.result() for one in others] == [None] * 60
    assert layer.weight.grad.eq(100 * 64).all()


CONVOLUTIONS = {
    "small": (lambda: nn.Conv2d(21, 10, 3, padding=1), (3, 21, 7, 9)),
    "large": (lambda: nn.Conv2d(6, 20, (3, 2), padding=1, groups=2), (2, 6, 30, 21)),
    "strided": (lambda: nn.Conv2d(6, 9, 5, (2, 3), 1, (2, 1), groups=3), (2, 6, 24, 25)),
    "long": (lambda: nn.Conv1d(3, 4, 7, padding=9, dilation=3), (2, 3, 700)),
    "transposed": (lambda: nn.ConvTranspose3d(3, 4, 3, 2, 1), (2, 3, 3, 4, 6)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_gradient_of_a_convolutions_weight(name, dynamic):
    make, shape = CONVOLUTIONS[name]
    layer, x = make(), torch.randn(shape)
    fast = lw.compile(layer, strict=True, dynamic=dynamic)
    close(gradients(layer, lambda: fast(x).sin().mean()), gradients(layer, lambda: layer(x).sin().mean()))
    total = fast(x).sum()
    with on_our_kernels():
        total.backward()


def test_a_convolutions_patches_are_never_all_in_memory():
    layer, x = nn.Conv2d(16, 16, 3, padding=1), torch.randn(2, 16, 64, 64)
    fast = lw.compile(lambda: torch.autograd.grad(layer(x).sin().sum(), layer.weight))
    fast()
    assert 0 < lw.explain(fast).arena_bytes < 4 * x.nbytes
