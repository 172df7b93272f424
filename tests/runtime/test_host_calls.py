"""What runs in torch from inside a program: custom operators, those without a lowering, and control flow."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import lampwork as lw
from tests.agreement import assert_agrees, assert_builder_agrees


@torch.library.custom_op("host_tests::scale", mutates_args=())
def scale(x: Tensor, factor: float, extra: Tensor | None = None) -> tuple[Tensor, Tensor]:
    if factor < 0:
        raise KeyError("negative factor")
    return x * factor, x.sum(0) if extra is None else x.sum(0) + extra


scale.register_fake(lambda x, factor, extra=None: (torch.empty_like(x), x.new_empty(x.shape[1:])))


@torch.library.custom_op("host_tests::lies", mutates_args=())
def lies(x: Tensor) -> Tensor:
    return x[:1].clone()


lies.register_fake(torch.empty_like)


def test_custom_operator_between_kernels():
    def function(x):
        scaled, total = scale(x.exp(), 3.0, extra=x[0])
        return scaled.sin() + total

    with lw.counters.expect(graphs=1, fallback_ops=0):
        assert_agrees(function, (torch.randn(4, 5),), (torch.randn(7, 3),), dynamic=True, strict=False)


def test_its_exception_reaches_the_caller_and_the_next_call_works():
    calls = [(torch.ones(2, 3), factor) for factor in (1.0, -1.0, 1.0)]
    assert_agrees(lambda x, factor: scale(x + 1, factor)[1] * 2, *calls, strict=False)


def test_a_fake_kernel_that_lies_is_named():
    with pytest.raises(lw.LampworkError, match=r"host_tests.lies.*\[1\].*\[9\]"):
        lw.compile(lambda x: lies(x) + 1)(torch.ones(9))


def with_a_fallback(x):
    return torch.linalg.inv(x @ x.T + torch.eye(4)).abs()


def test_an_operator_without_a_lowering_is_counted():
    with lw.counters.expect(fallback_ops=2):
        report = lw.explain(assert_agrees(with_a_fallback, (torch.randn(4, 6),), strict=False))
    assert "aten.linalg_inv_ex.default" in report.fallback_ops
    assert report.kernels > 0


def test_strict_names_the_operator_and_the_line():
    with pytest.raises(lw.UnsupportedError, match=r"linalg_inv_ex.*test_host_calls.py:\d+: return torch.linalg"):
        lw.compile(with_a_fallback, strict=True)(torch.randn(4, 6))


class Doubling(Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs or {})
        return result.as_subclass(Tensor) * 2 if function is torch.sin else result


@pytest.mark.parametrize(
    ("function", "make"),
    [
        (lambda x: (torch.fft.rfft(x * 2).conj() * 1j).abs() + 1, lambda: torch.arange(8.0)),
        (lambda x: torch.view_as_real(x.mul_(2)).sum(-1) + x.imag, lambda: torch.arange(5.0) * (1 + 2j)),
        (lambda x: (x.view(torch.int32) + 1, x.view(torch.int16) + 1), lambda: torch.arange(6.0)),
        (lambda x: (x @ torch.ones(3, 2)).relu(), lambda: torch.eye(3).to_sparse()),
        (lambda x: x.to_sparse().to_dense() + 1, lambda: torch.eye(3)),
        (lambda x: x.dequantize() + 1, lambda: torch.quantize_per_tensor(torch.arange(5.0), 0.5, 1, torch.quint8)),
        (lambda x: torch.sin(x) + 1, lambda: torch.arange(5.0).as_subclass(Doubling)),
        (lambda x: torch.vmap(torch.func.grad(lambda y: y.sin().sum()))(x), lambda: torch.ones(3, 2)),
        (lambda x: x[:2].as_strided((5,), (1,)) * 2, lambda: torch.arange(9.0)[1:4]),
    ],
    ids=["fft", "complex", "punned", "sparse", "made sparse", "quantised", "subclass", "torch.func", "outside"],
)
@pytest.mark.filterwarnings("ignore")
def test_other_kinds_of_tensor(function, make):
    torch.testing.assert_close(lw.compile(function)(make()), function(make()))


def test_sizes_from_data():
    def function(x, k):
        kept = x[x > 0]
        count = k.sum().item()
        torch._check(count >= 0)
        return kept.sum() + kept.shape[0], x.nonzero(), torch.ones(count) * x.max().item(), count + 1, x.unique()

    calls = [(torch.tensor(x), torch.tensor(k)) for x, k in (([1.0, 0, -2, 1], 3), ([0.0] * 4, 0), ([2.0] * 4, 1))]
    with lw.counters.expect(graphs=1):
        assert_agrees(function, *calls, (torch.ones(4), torch.tensor(-1)), strict=False)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_views_by_numbers_from_data(requires_grad):
    def function(x, bounds):
        start, end = bounds.tolist()
        return x[start:end:2].exp(), x[:, :end], x[start] + 1

    x = torch.randn(7, 3, requires_grad=requires_grad)
    calls = [(x, torch.tensor(bounds)) for bounds in ((1, 5), (-3, 99), (4, -9), (7, 8))]
    assert_agrees(function, *calls, strict=not requires_grad)


def test_assignment_through_a_mask():
    def function(x, values):
        x[x < 0] = values
        x[x > 5] = 0
        return x.masked_select(x.unsqueeze(1) > 0)

    assert_agrees(function, *((torch.tensor(x), torch.tensor([7.0, 2])) for x in ([-1.0, 3, -2], [-1.0, 3, 2])))


def test_cond():
    def function(x):
        return torch.cond(x.sum() > 0, lambda y: y.t().sin() @ y, lambda y: y.t().cos() @ y, (x * 2,)) + 1

    with lw.counters.expect(graphs=1):
        assert_agrees(function, (torch.ones(3, 5),), (-torch.ones(4, 2),), dynamic=True)


def test_gradient_through_cond():
    x = torch.ones(3, requires_grad=True)
    lw.compile(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))(x).sum().backward()
    torch.testing.assert_close(x.grad, x.cos())


def test_while_loop():
    def function(x, limit):
        carried = (torch.zeros((), dtype=torch.int64), x + 1)
        steps, y = torch.while_loop(lambda n, y: y.sum() < limit, lambda n, y: (n + 1, y * 2), carried)
        return steps, y.mul_(3)

    assert_agrees(function, *((torch.ones(5), torch.tensor(limit)) for limit in (100.0, 0.0)))


def test_constants_are_fresh_at_each_call():
    assert_agrees(lambda x: torch.tensor([1.0, 2, 3]).add_(x), (torch.ones(3),), (torch.ones(3),))


def test_random_draws_are_eagers():
    def build():
        return lambda x: (torch.rand(3), x + torch.randn_like(x), x.clone().uniform_(), torch.randperm(5)), [
            (torch.ones(3, 7).T,)
        ]

    assert_builder_agrees(build, fullgraph=True, strict=True)


@pytest.mark.usefixtures("each_target")
def test_long_dropout_masks_are_eagers():
    """A lone word first puts each draw astride the generator's blocks."""

    def function(x):
        return [
            (torch.rand(n), F.dropout(x[: 2048 + 311 * n], p)) for n, p in enumerate((0.1, 0.5, 0.99, 1e-9))
        ], torch.randn(3)

    assert_agrees(function, (torch.ones(4000),), (torch.ones(4000, dtype=torch.float64),))


def test_an_idle_dropout_returns_its_argument_at_dynamic_sizes():
    assert_agrees(lambda x: F.dropout(x, 0.5, training=False).add_(1), (torch.ones(5),), dynamic=True)


def test_grad_mode_stays_as_the_function_left_it():
    def function(x):
        torch.set_grad_enabled(False)
        return x + 1

    compiled = lw.compile(function, fullgraph=True, strict=True)
    for _ in range(2):
        with torch.enable_grad():
            compiled(torch.ones(3))
            assert not torch.is_grad_enabled()
