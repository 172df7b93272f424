"""The algebra of sizes against Python's integers."""

import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from lampwork.ir.indexing import coordinates, flatten, unflatten
from lampwork.ir.sizes import Axis, Symbol, at_most, evaluate, maximum, minimum

N, M = Symbol("n", least=1), Symbol("m", least=2)
ROW, COLUMN = Axis(0, N.expr), Axis(1, 6)
POINTS = [
    {N: n, M: m, ROW: row, COLUMN: column}
    for n, m, column in itertools.product((1, 2, 7), (2, 3, 12), range(6))
    for row in range(n)
]
SUMS = [(operator.add,) * 2, (operator.sub,) * 2, (operator.mul,) * 2, (maximum, max), (minimum, min)]
DIVISIONS = [(operator.floordiv,) * 2, (operator.mod,) * 2]


def constant(number):
    return number, [number] * len(POINTS)


def variable(atom):
    return atom.expr, [point[atom] for point in POINTS]


def combine(functions, first, second):
    return functions[0](first[0], second[0]), list(map(functions[1], first[1], second[1]))


divisors = st.integers(1, 12).map(constant) | st.sampled_from([N, M]).map(variable)
expressions = st.recursive(
    st.integers(-7, 13).map(constant) | st.sampled_from([N, M, ROW, COLUMN]).map(variable),
    lambda inner: (
        st.builds(combine, st.sampled_from(SUMS), inner, inner)
        | st.builds(combine, st.sampled_from(DIVISIONS), inner, divisors)
    ),
    max_leaves=8,
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(expressions, expressions)
def test_values_and_bounds_are_right(first, second):
    assert [evaluate(first[0], point) for point in POINTS] == first[1]
    assert not at_most(first[0], second[0]) or all(map(operator.le, first[1], second[1]))


def test_a_reshape_and_its_inverse_cancel():
    shape, other = (N.expr, 6, M.expr), (M.expr, 2, 3 * N.expr)
    there = unflatten(flatten(coordinates(shape), shape), other)
    assert unflatten(flatten(there, other), shape) == coordinates(shape)
