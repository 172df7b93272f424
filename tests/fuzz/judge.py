"""Runs programs in eager, in the IR's interpreter and as C, and compares them."""

import dataclasses
import warnings

import torch

import lampwork as lw
from lampwork.backends.native import compile_native
from lampwork.compat.aten_expansion import expand
from lampwork.config import resolve
from lampwork.ir.interpreter import interpret
from lampwork.ops.lowering import lower
from lampwork.ops.table import TABLE
from lampwork.passes.pipeline import REWRITES
from tests.fuzz.programs import is_tame
from tests.native.agreement import assert_same, outcomes


class Both:
    """A backend that compiles a graph both ways, so that it is traced once."""

    def __init__(self):
        self.interprets = False

    def __call__(self, graph, example_inputs):
        native = compile_native(graph, example_inputs, resolve()).run
        expansion = expand(graph, TABLE, None)
        ir = lower(expansion).graph
        for rewrite in REWRITES:
            rewrite(ir)
        constants = tuple(expansion.constants.values())
        return lambda *arguments: interpret(ir, (*arguments, *constants)) if self.interprets else native(*arguments)


def stays_exact(program, growth):
    """The steps were chosen at one size. At another they may be invalid, or need rounding."""
    names = [line.partition(" = ")[0] for line in program.body[:-1]]
    body = (*(f"{line}; seen.append({name}.clone())" for name, line in zip(names, program.body, strict=False)),)
    (seen,) = outcomes(dataclasses.replace(program, body=("seen = []", *body, "return seen")).function(), [program.arguments(growth)])
    return isinstance(seen, list) and all(map(is_tame, seen))


def check(*programs):
    """The programs share one graph, and one run of the C compiler."""
    functions, backend = [program.function() for program in programs], Both()

    def run_all(arguments):
        return [function(*own) for function, own in zip(functions, arguments, strict=True)]

    def outcome(function, growths):
        arguments = [program.arguments(growth) for program, growth in zip(programs, growths, strict=True)]
        return function(arguments), arguments

    lw.reset()
    dynamic = any(program.dynamic for program in programs)
    compiled = lw.compile(run_all, fullgraph=True, dynamic=dynamic, backend=backend)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        grown = tuple(next((n for n in (12, 2) if program.dynamic and stays_exact(program, n)), 0) for program in programs)
        for growths in dict.fromkeys([(0,) * len(programs), grown]):
            expected = outcome(run_all, growths)
            for backend.interprets in (True, False):
                try:
                    assert_same(outcome(compiled, growths), expected, rtol=0, atol=0)
                except AssertionError as difference:
                    side = "the interpreter" if backend.interprets else "the C"
                    raise AssertionError(f"{side} differs from eager, with growth {growths}: {difference}") from difference
