"""An error at run time is eager's, after eager's side effects and through the user's handlers."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lampwork as lw
from tests.frontend.scenarios import agree, each_route, outcome, ramp

GOOD, BAD = torch.tensor([0]), torch.tensor([7])


def caught(log, state, ids):
    try:
        return state[ids]
    except IndexError:
        return state * 0


def cleaned_up(log, state, ids):
    log.append("start")
    try:
        return state[ids]
    finally:
        log.append("end")


def between_effects(log, state, ids):
    log.append(state * 2)
    found = state[ids]
    log.append("after")
    return found


def suppressed(log, state, ids):
    with contextlib.suppress(IndexError):
        log.append(state[ids])
    return state + 1


def after_a_write(log, state, ids):
    before = state * 2
    state.add_(1)
    try:
        return state[ids]
    except IndexError:
        return before + state


def after_a_partial_write(log, state, ids):
    state[1:2] += state[0]
    state.index_copy_(0, torch.tensor([2]), ramp(1))
    log.append(1)
    return state[ids]


def after_a_draw(log, state, ids):
    log.append(torch.rand(2))
    return F.dropout(state)[ids] + torch.rand(1)


def under_no_grad(log, state, ids):
    with torch.no_grad(), torch.autocast("cpu"):
        return state[ids] + 1


def unused(log, state, ids):
    state[ids][0]
    return state + 1


def singular(log, state, ids):
    try:
        return torch.linalg.cholesky(torch.eye(2) * (1 - ids))
    except RuntimeError:
        return state


def divided(log, state, ids):
    log.append(1)
    return state.long() // (ids - 7)


@each_route
@pytest.mark.parametrize(
    "body",
    [
        *(caught, cleaned_up, between_effects, suppressed, after_a_write, after_a_partial_write, after_a_draw),
        *(under_no_grad, unused, singular, divided),
    ],
)
def test_an_operator_fails_on_the_second_call(body, route):
    def story(wrap):
        log, state = [], ramp(3)
        fast = wrap(lambda ids: body(log, state, ids))
        results = [outcome(fast, ids) for ids in (GOOD, BAD, GOOD)]
        return results, log, state, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")

    agree(story, route)


def test_batch_statistics_are_updated_once():
    def story(wrap):
        model, log = nn.BatchNorm1d(3), []
        fast = wrap(lambda x, labels: (log.append(1), F.cross_entropy(model(x), labels))[1])
        return [outcome(fast, ramp(2, 3), labels.repeat(2)) for labels in (GOOD, BAD)], model.state_dict(), log

    agree(story)


def test_the_message_is_eagers_and_has_no_context_of_ours():
    with pytest.raises(IndexError, match="index 7 is out of bounds for dimension 0 with size 3") as raised:
        lw.compile(lambda x, ids: x[ids], fullgraph=True)(ramp(3), BAD)
    assert raised.value.__context__ is None


def test_a_large_cache_that_is_only_written_is_not_copied(monkeypatch):
    def step(cache, log, place, ids):
        log.append(1)
        for layer in range(2):
            cache[layer].index_copy_(0, place, ramp(1, 8))
            seen = cache[layer].sum(0)
        return seen[ids]

    fast, cache = lw.compile(step, fullgraph=True), torch.zeros(2, 4096, 8)
    fast(cache, [], GOOD, GOOD)
    monkeypatch.setattr(torch.Tensor, "clone", None)
    assert fast(cache, [], BAD, GOOD).item() == 2


NUMBERS = {
    "product": (lambda x, n: x * (n * n / 1e18), [2, 3, 5_000_000_000]),
    "sum": (lambda x, n: x * ((n + n) // 2**61), [2, 3, 2**62 + 9]),
    "power": (lambda x, n: x + n**9 % 1000, [2, 3, 1001]),
    "shift": (lambda x, n: x + (1 << n) % 1000, [2, 3, 70]),
    "hash": (lambda x, n: x + n * 6364136223846793005 % 2**64 % 1000, [2, 3, 4]),
    "power of a size": (lambda x, n: x[:1] + x.repeat(n).shape[0] ** 8 % 1000, [2, 3, 999]),
    "argument": (lambda x, n: x + n % 7, [2, 3, 2**64 + 5, 4]),
    "argument when traced": (lambda x, n: x + n % 7, [2, 2**64 + 5, 4]),
    "from data": (lambda x, n: x + (x.long() * n).sum().item() ** 3 % 1000, [2, 3, 10**7]),
    "square root": (lambda x, v: x * math.sqrt(v), [2.0, 3.0, -1.0]),
    "fractional power": (lambda x, v: x * v**0.5, [2.0, 3.0, -1.0]),
    "large power": (lambda x, v: x * (v**400.0 > 1), [2.0, 3.0, 10.0]),
    "logarithm": (lambda x, v: x * math.log2(v), [2.0, 3.0, 0.0]),
    "root of data": (lambda x, v: x * math.sqrt((x * v).sum().item()), [2.0, 3.0, -1.0]),
    "integer of a float": (lambda x, v: x + int(v) % 7, [2.0, 3.0, 1e30, math.inf]),
    "integer of NaN": (lambda x, v: x + int((x * v).sqrt().sum().item()), [2.0, 3.0, -1.0]),
    "division": (lambda x, n: x * (6 // n), [2, 3, 0]),
    "masked_fill": (lambda x, n: x.to(torch.int8).masked_fill(x > 0, n), [2, 3, 300]),
    "fill of halves": (lambda x, v: x.half().masked_fill(x > 0, v), [2.0, 3.0, -1e9, -math.inf]),
    "fill by a tensor": (lambda x, v: x.half().masked_fill(x > 0, x[0] * v), [2.0, 3.0, -1e9]),
    "full": (lambda x, n: torch.full((2,), n, dtype=torch.int16), [2, 3, 70_000]),
    "assignment": (lambda x, n: (y := x.to(torch.int8), y.__setitem__(0, n))[0], [2, 3, 300]),
    "clamp": (lambda x, n: x.to(torch.int8).clamp(max=n), [2, 3, 300]),
    "where": (lambda x, v: torch.where(x > 1, x.half(), v), [2.0, 3.0, -1e9]),
    "alpha": (lambda x, n: torch.add(y := x.to(torch.int8), y, alpha=n), [2, 3, 300]),
    "tensor": (lambda x, n: torch.tensor([n], dtype=torch.int8), [2, 3, 300]),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_that_varies(name):
    function, numbers = NUMBERS[name]
    agree(lambda wrap: [outcome(fast, ramp(2), number) for fast in [wrap(function)] for number in numbers])


@pytest.mark.parametrize("name", ["product", "argument", "square root", "masked_fill"])
@pytest.mark.parametrize("route", ["after a break", "torch.compile"])
def test_a_number_that_varies_in_a_frame(name, route):
    function, numbers = NUMBERS[name]
    agree(lambda wrap: [outcome(fast, ramp(2), number) for fast in [wrap(function)] for number in numbers], route)


@pytest.mark.parametrize("route", ["whole", "after a break"])
@pytest.mark.parametrize(
    "body", [lambda x, m: x[m] + x, lambda x, m: x[m][0], lambda x, m: x[m].argmax(), lambda x, m: x[m] * x[~m]]
)
def test_a_size_from_data_broadcasts_and_raises_as_any_other(body, route):
    masks = torch.tensor([[1, 1, 1], [0, 1, 0], [0, 0, 0], [1, 1, 0]]).bool()
    agree(lambda wrap: [outcome(fast, ramp(3), mask) for fast in [wrap(body)] for mask in masks], route)


def shifted(x):
    x[1:] += x[:-1]


def shifted_rows(x):
    x[:, 1:] += x[:, :-1]


def assigned(x):
    x[1:] = x[:-1]


def by_its_own_row(x):
    x *= x[0]


def apart(x):
    x[:, 0] += x[:, 1]
    x[:1] *= x[2:]
    x[:, :2] = x[:, 2:]


@pytest.mark.parametrize("body", [shifted, shifted_rows, assigned, by_its_own_row, apart])
def test_a_write_that_overlaps_its_source(body):
    agree(lambda wrap: (outcome(wrap(body), x := ramp(3, 4)), x))


@pytest.mark.parametrize("dynamic", [False, {"x": 0}])
def test_a_write_beside_its_source_is_compiled(dynamic):
    def body(x):
        x[:, 0] += x[:, 1]
        x[:, :2] = x[:, 2:]

    agree(lambda wrap: (wrap(body)(x := ramp(3, 4)), x), fullgraph=True, strict=True, dynamic=dynamic)


def test_arguments_that_come_to_overlap():
    def story(wrap):
        fast, x = wrap(lambda a, b: a.add_(b) * 1), ramp(8)
        return [outcome(fast, x[:4], x[start : start + 4]) for start in (4, 1, 0)], x

    agree(story)


@pytest.mark.parametrize("change", [torch.Tensor.double, torch.Tensor.half, lambda x: x[:1], lambda x: x[:1].expand(4)])
def test_a_program_never_takes_a_tensor_that_it_was_not_made_for(change):
    def body(x):
        return x * 2

    unguarded = torch._dynamo.optimize("lampwork", guard_filter_fn=lambda guards: [False] * len(guards))(body)
    with lw.counters.expect(graphs=1):
        for x in (ramp(4), change(ramp(4))):
            torch.testing.assert_close(unguarded(x), body(x))


@each_route
@pytest.mark.parametrize("is_static", [False, True])
def test_a_weight_whose_data_is_replaced(is_static, route):
    def story(wrap):
        layer = nn.Linear(4, 4).requires_grad_(False)
        if is_static:
            torch._dynamo.mark_static_address(layer.weight, guard=True)
        fast, results = wrap(lambda: layer.weight * 2), []
        for change in (torch.clone, torch.Tensor.double, torch.Tensor.t, lambda x: x[:1].clone()):
            layer.weight.data = change(layer.weight.data)
            results.append(fast())
        return results

    agree(story, route)
