"""What is left to torch costs only itself, and `explain`, a warning and `strict` all say so."""

import warnings

import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

import lampwork as lw

pytestmark = pytest.mark.usefixtures("without_gradients")
WEIGHT = randn(8, 8)


def in_place_reshape(y):
    y = y.clone()
    y.resize_(4, 8)
    return y * 2


def resized_result(y):
    result = torch.empty(0)
    torch.add(y, y, out=result)
    return result


OBSTACLES = {
    "unique rows": lambda y: torch.unique(y.round(), dim=0),
    "vmap of a resize": lambda y: torch.vmap(torch.outer)(y, resized_result(y)).sum(0),
    "nested": lambda y: torch.nested.to_padded_tensor(
        torch.nested.as_nested_tensor([y[0], y[1, :3]], layout=torch.jagged), 0.0, (2, 8)
    ),
    "resize": in_place_reshape,
    "out": resized_result,
}


@pytest.mark.parametrize("name", OBSTACLES)
def test_an_obstacle_costs_only_itself(name):
    def function(x):
        return OBSTACLES[name](x @ WEIGHT) @ WEIGHT

    fast, x = lw.compile(function), randn(8, 8)
    assert_close(fast(x), function(x), atol=1e-4, rtol=1e-4)
    with torch.profiler.profile() as profile:
        fast(x)
    assert "aten::mm" not in {event.key for event in profile.key_averages()}
    report = lw.explain(fast)
    assert report.ran_eagerly
    assert all(one.remedy for one in report.ran_eagerly)
    with pytest.raises(lw.UnsupportedError):
        lw.compile(function, strict=True)(x)


@torch.library.custom_op("left_to_torch::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight.T


project.register_fake(lambda x, weight: x.new_empty(x.shape[0], weight.shape[0]))


class Hidden(nn.Linear):
    @torch.compiler.disable
    def forward(self, x):
        return super().forward(x)


class Custom(nn.Linear):
    def forward(self, x):
        return project(x, self.weight)


class Model(nn.Module):
    def __init__(self, kind, width):
        super().__init__()
        self.own, self.other = nn.Linear(64, 64), kind(64, width)

    def forward(self, x):
        return self.other(self.own(x)).relu()

    def encode(self, x):
        return self.other(x)


@pytest.mark.parametrize("kind", [Hidden, Custom])
@pytest.mark.parametrize(("width", "warnings_given"), [(512, 1), (4, 0)])
def test_one_warning_if_most_arithmetic_is_torchs(kind, width, warnings_given):
    fast = lw.compile(Model(kind, width))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (16, 16, 16, 9):
            fast(randn(rows, 64))
    assert ["of the arithmetic runs in torch" in str(one.message) for one in caught] == [True] * warnings_given
    report = lw.explain(fast)
    assert 0 < report.share < 1
    assert (
        "other (Hidden) ran linear eagerly" if kind is Hidden else "the custom operator left_to_torch::project"
    ) in str(report)


@pytest.mark.parametrize("kind", [Hidden, Custom])
def test_strict_refuses_at_every_call(kind):
    fast = lw.compile(Model(kind, 4), strict=True)
    for _ in range(3):
        with pytest.raises(lw.UnsupportedError, match="strict=True"):
            fast(randn(2, 64))


def test_strict_allows_a_split_operator_and_a_break_that_computes_nothing():
    model, x = Model(Custom, 4), randn(2, 64)

    def branching(x):
        return model(x) if x.sum() > 0 else -model(x)

    assert_close(lw.compile(branching, strict=True, split_ops=["left_to_torch::project"])(x), branching(x))


def test_a_submodule_that_another_method_calls():
    model, x = Model(nn.Linear, 512), randn(2, 64)
    fast = lw.compile(model)
    with pytest.warns(lw.PerformanceWarning, match="most of encode runs in torch"):
        fast.encode(x)
    (cause,) = lw.explain(fast).ran_eagerly
    assert cause.reason.startswith("other (Linear) ran eagerly")
    with pytest.raises(lw.UnsupportedError, match="other"):
        lw.compile(model, strict=True).encode(x)

    assert "model.encode = lw.compile(model.encode)" in cause.remedy
    model.encode = lw.compile(model.encode, strict=True)
    assert_close(lw.compile(model, strict=True).encode(x), model.other(x))


def test_a_package_that_will_need_torch_says_so(packaged):
    with pytest.warns(lw.PerformanceWarning, match="need torch.*left_to_torch::project"):
        assert packaged(Model(Custom, 4), (randn(2, 64),)).needs_torch
