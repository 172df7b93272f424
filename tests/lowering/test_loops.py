"""`cond`, `while_loop` and the scans, which run inside the program."""

import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.scan import scan
from torch.export import Dim
from torch.testing import assert_close

import lampwork as lw
from tests.agreement import assert_agrees, assert_native, interpreted

pytestmark = pytest.mark.usefixtures("without_gradients")


def zero():
    return torch.zeros((), dtype=torch.long)


def either_product(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin() @ x.T, lambda x: x.cos() @ x.T, (x,)) + x.sin().sum()


def swapping(x):
    return torch.while_loop(
        lambda n, a, b: n < x.shape[0], lambda n, a, b: (n + 1, b + a.mean(), a.clone()), (zero(), x, x * 2)
    )


def reading_the_start_inside(x):
    """What was computed from the first state must not follow the later ones, nor be taken for what is."""
    doubled = x.flip(0) * 2
    return (
        torch.while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, y.flip(0) * 2 + doubled), (zero(), x))[1]
        + x.flip(0) * 2
    )


def sizes_from_data_inside(x):
    def body(n, total):
        return n + 1, total + x[x > n / 2].sum()

    return torch.while_loop(lambda n, _: n < x.shape[0], body, (zero(), torch.zeros(())))[1]


def nested(x):
    def body(n, y):
        return n + 1, torch.cond(n % 2 == 0, lambda y: y.tanh(), lambda y: y + y.sum(0), (y,))

    return torch.while_loop(lambda n, _: n < 5, body, (zero(), x))[1]


def scanning(x):
    return scan(lambda total, row: (total * 0.5 + row, total.sin()), torch.zeros_like(x[0]), x, reverse=True)[0]


def linear_recurrence(x):
    def combine(left, right):
        return left[0] * right[0], right[0] * left[1] + right[1]

    return associative_scan(combine, (x.sigmoid(), x), 0, combine_mode="generic")[1].contiguous()


PROGRAMS = [
    either_product,
    swapping,
    reading_the_start_inside,
    sizes_from_data_inside,
    nested,
    scanning,
    linear_recurrence,
]


@pytest.mark.parametrize("backend", ["native", interpreted])
@pytest.mark.parametrize("program", PROGRAMS)
def test_one_program_serves_every_length(program, backend):
    assert_native(program, (randn(3, 5).abs(),), (-randn(9, 5).abs(),), backend=backend)


@pytest.mark.parametrize("program", [either_product, nested])
def test_a_package_needs_no_torch(program, packaged):
    package = packaged(program, (randn(3, 5),), dynamic_shapes=({0: Dim.DYNAMIC},))
    assert not package.needs_torch
    for x in (randn(4, 5).abs(), -randn(7, 5).abs()):
        assert_close(package(x), program(x))


def test_a_carried_integer():
    def count(x):
        return torch.while_loop(lambda n, y: n < 5, lambda n, y: (n + 2, y + n), (0, x))[1]

    assert_native(count, (randn(4),))


def test_an_operator_in_torch_inside_a_loop():
    def invert(x):
        return torch.while_loop(
            lambda n, y: n < 3, lambda n, y: (n + 1, (y @ y.T + x).inverse().contiguous()), (zero(), x)
        )[1]

    fast = assert_native(invert, (torch.eye(4) * 3 + randn(4, 4) / 9,), strict=False)
    assert lw.explain(fast).fallback_ops


def test_a_branch_that_is_not_taken_checks_nothing():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.bad = nn.Buffer(randn(4, 3)), nn.Buffer(torch.tensor([10**9]))

        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x + F.embedding(self.bad, self.table), (x,))

    fast = assert_native(Model(), (torch.ones(1, 3),), freeze=True)
    with pytest.raises(IndexError):
        fast(-torch.ones(1, 3))


def test_branches_whose_sizes_differ():
    def pick(x):
        return torch.cond(x.sum() > 0, lambda x: x[:2] * 2, lambda x: x[:3] * 3, (x,)) + 1

    assert_agrees(pick, (torch.ones(5),), (-torch.ones(5),))


def test_an_attribute_that_is_restored_after_a_branch():
    class State:
        depth = None

    def nested_call(x):
        before, state.depth = state.depth, 3
        result = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        state.depth = before
        return result

    state = State()
    state.depth = None
    lw.compile(nested_call, fullgraph=True)(randn(3))
    assert state.depth is None


def test_a_signal_stops_a_loop_that_never_ends():
    def stop(*_):
        raise KeyboardInterrupt

    fast = lw.compile(lambda x: torch.while_loop(lambda x: x < 1, lambda x: (x * 2,), (x,)), fullgraph=True)
    fast(torch.tensor(0.1))
    earlier = signal.signal(signal.SIGALRM, stop)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            fast(torch.tensor(0.0))
    finally:
        signal.signal(signal.SIGALRM, earlier)
