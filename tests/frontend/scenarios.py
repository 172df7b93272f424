"""Runs a scenario in eager and compiled. It takes `wrap`, which compiles or not, and returns what it observed."""

import functools
import random

import numpy
import pytest
import torch
from torch.testing import assert_close

import lampwork as lw


def after_a_break(function, **options):
    def broken(*args, **keywords):
        torch._dynamo.graph_break()
        return function(*args, **keywords)

    return lw.compile(broken, **options)


def through_torch(function, **options):
    return torch.compile(function, backend="lampwork", options=options)


ROUTES = {"whole": lw.compile, "after a break": after_a_break, "torch.compile": through_torch}
each_route = pytest.mark.parametrize("route", ROUTES)


def assert_same(actual, expected):
    assert type(actual) is type(expected), f"{actual!r} is not {expected!r}"
    if isinstance(expected, torch.Tensor | numpy.ndarray):
        assert_close(actual, expected, equal_nan=True)
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), f"{actual!r} is not {expected!r}"
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected or repr(actual) == repr(expected)


def observe(scenario, wrap):
    torch.manual_seed(5), random.seed(5), numpy.random.seed(5)
    return scenario(wrap), torch.rand(1), random.random()


def agree(scenario, route="whole", **options):
    expected = observe(scenario, lambda function: function)
    assert_same(observe(scenario, functools.partial(ROUTES[route], **options)), expected)


def outcome(call, *args):
    try:
        return call(*args)
    except Exception as error:
        return type(error).__name__


def ramp(*shape, grad=False):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).reshape(shape).requires_grad_(grad)
