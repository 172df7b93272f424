"""`freeze` and `quantize`, compiled and in packages."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lampwork as lw
from lampwork.targets.cpu.instruction_sets import runnable_instruction_sets

TARGETS = [target.name for target in runnable_instruction_sets()]


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


class Folding(nn.Module):
    """Much of its work depends on weights alone."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.utils.parametrizations.weight_norm(nn.Conv2d(32, 48, 3, padding=1))
        self.norm = nn.BatchNorm2d(48)
        self.first, self.second = nn.Linear(48, 70), nn.Linear(48, 70)
        self.positions = nn.Embedding(200, 140)
        self.down, self.up = nn.Parameter(torch.randn(140, 4)), nn.Parameter(torch.randn(4, 48))
        self.register_buffer("calls", torch.zeros(()))
        self.norm.running_var.uniform_(0.5, 2)
        self.eval()

    def forward(self, image):
        self.calls += 1
        x = self.norm(self.convolution(image)).relu().flatten(2).transpose(1, 2)
        weight = torch.cat([self.first.weight, self.second.weight]) + 0.1 * self.down @ self.up
        table = self.positions(torch.arange(x.shape[1])) * torch.arange(140).cos()
        mixed = torch.zeros(x.shape[1], 140)
        mixed[:, :48] = x[0]
        return F.linear(x, weight) + table + mixed + self.calls, self.first.weight * 2


def launches(call):
    return sum(kernel.launches for kernel in lw.time_kernels(call, repeats=1).kernels)


@pytest.mark.parametrize("dynamic", [False, True])
def test_constants_are_worked_out_once(dynamic):
    model = Folding()
    eager, frozen = copy.deepcopy(model), lw.compile(model, freeze=True, fullgraph=True, strict=True, dynamic=dynamic)
    for shape in [(2, 32, 9, 11), (2, 32, 9, 11), (3, 32, 12, 7) if dynamic else (2, 32, 9, 11)]:
        image = torch.randn(shape)
        assert_close(result := frozen(image), eager(image), atol=1e-4, rtol=1e-4)
        result[1].zero_()  # it belongs to the caller
    plain = lw.compile(eager, dynamic=dynamic)
    assert launches(lambda: frozen(image)) <= launches(lambda: plain(image)) - 4


def test_a_change_that_torch_sees_still_shows():
    model, other, image = Folding(), Folding(), torch.randn(1, 32, 4, 4)
    frozen = lw.compile(model, freeze=True)
    frozen(image)
    for assign in (False, True):
        other.down.mul_(2)
        model.load_state_dict(copy.deepcopy(other.state_dict()), assign=assign)
        with lw.counters.expect(graphs=0):
            assert_close(frozen(image), other(image), atol=1e-4, rtol=1e-4)


def test_a_constant_index_out_of_range_raises_at_every_call():
    frozen = lw.compile(Folding(), freeze=True)
    for _ in range(2):
        with pytest.raises(IndexError, match="out of range"):
            frozen(torch.randn(1, 32, 15, 15))


def test_gradients_leave_weights_as_they_are():
    model, x = nn.Linear(64, 64), torch.randn(3, 64)
    with torch.enable_grad(), pytest.warns(lw.PerformanceWarning, match="neither frozen nor quantized"):
        assert_close(result := lw.compile(model, quantize="int8")(x), model(x))
    assert result.requires_grad


def test_a_frozen_package(tmp_path):
    model, image = Folding(), torch.randn(2, 32, 9, 11)
    package = lw.load(lw.export(model, (image,), path=tmp_path / "model.lwp", freeze=True, targets=TARGETS[:1]))
    for _ in range(2):
        assert_close(package(image), model(image), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("rows", "kernel"), [(9, "lw_matmul("), (301, "lw_matmul_panels(")])
def test_float_weights_are_laid_out_for_the_rows(each_target, rows, kernel):
    class Projection(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(500, 203) / 20)

        def forward(self, x):
            return (x @ self.weight).relu()

    model, x = Projection(), torch.randn(rows, 500)
    frozen = lw.compile(model, freeze=True)
    assert_close(frozen(x), expected := model(x), atol=1e-5, rtol=1e-5)
    assert kernel in lw.explain(frozen).source
    model.weight.data[1, 1] = 100  # one value is not noticed, so it tells that the copy is read
    assert_close(frozen(x), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("options", [{"freeze": True}, {"quantize": "int8"}], ids=["frozen", "int8"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_whole_weight_that_changes_unseen_by_torch_is_followed(options, mode):
    with mode():
        model, x = nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128)).eval(), torch.randn(256, 128)
        weight, update = model[0].weight, torch.randn(128, 4) @ torch.randn(4, 128) / 1e3
        fast = lw.compile(model, **options)
        changes = [
            lambda: weight.data.add_(update),
            lambda: weight.data.mul_(torch.rand(128, 128) < 0.1),
            lambda: weight.data.mul_(-2),
            lambda: model[1].running_var.data.mul_(4),
            lambda: weight.data.zero_(),
            lambda: weight.data.copy_(update),
        ]
        fast(x)
        for change in changes:
            change()
            assert fast(x).equal(lw.compile(copy.deepcopy(model), **options)(x))
