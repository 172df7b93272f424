"""Runs programs in eager, in the IR's interpreter and as C, and compares them."""

import dataclasses
import warnings

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_flatten, tree_unflatten

import lampwork as lw
from lampwork.compiler import Traced
from lampwork.dispatch.backends.choice import own_target
from lampwork.dispatch.backends.native import NativeBackend
from lampwork.frontend.aten.expansion import expand
from lampwork.ir.interpreter import interpret
from lampwork.lowering.table import TABLE
from lampwork.support.config import resolve
from tests.agreement import assert_same, outcomes
from tests.compiler.fuzz.programs import is_tame


class Both:
    """A backend that compiles one expansion of a graph both ways."""

    def __init__(self):
        self.interprets, self.options = False, resolve()

    def __call__(self, graph, example_inputs=()):
        expansion = expand(graph, TABLE, None)
        target = own_target([device := torch.get_default_device()], self.options)
        native, _ = NativeBackend(self.options, target=target).compile(expansion)
        ir, constants = Traced(expansion).lower(target).graph, tuple(expansion.constants.values())  # before any pass
        return lambda *arguments: (
            interpret(ir, (*arguments, *constants), device) if self.interprets else native(*arguments)
        )


def with_static_sizes(function, examples, backend):
    """FX's own tracer is many times quicker than Dynamo, and is enough where no guard is needed."""
    flat, structure = tree_flatten(examples)
    shapes = []

    def flattened(tensors):
        outputs, shape = tree_flatten(function(tree_unflatten([tensors[n] for n in range(len(flat))], structure)))
        shapes.append(shape)
        return outputs

    module, fakes = torch.fx.symbolic_trace(flattened), FakeTensorMode()
    (whole,) = module.graph.find_nodes(op="placeholder")
    for element in list(whole.users):
        with module.graph.inserting_before(whole):
            placeholder = module.graph.placeholder(element.name)
        placeholder.meta["example_value"] = fakes.from_tensor(flat[element.args[1]])
        element.replace_all_uses_with(placeholder)
        module.graph.erase_node(element)
    module.graph.erase_node(whole)
    run = backend(module)
    return lambda arguments: tree_unflatten(list(run(*tree_flatten(arguments)[0])), shapes[0])


def stays_exact(program, growth):
    """The steps were chosen at one size. At another they may be invalid, or need rounding."""
    names = [line.partition(" = ")[0] for line in program.body[:-1]]
    body = (*(f"{line}; seen.append({name}.clone())" for name, line in zip(names, program.body, strict=False)),)
    (seen,) = outcomes(
        dataclasses.replace(program, body=("seen = []", *body, "return seen")).function(), [program.arguments(growth)]
    )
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
    if any(program.dynamic for program in programs):
        compiled = lw.compile(run_all, fullgraph=True, dynamic=True, backend=backend)
    else:
        compiled = with_static_sizes(run_all, [program.arguments() for program in programs], backend)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        grown = tuple(
            next((n for n in (12, 2) if program.dynamic and stays_exact(program, n)), 0) for program in programs
        )
        for growths in dict.fromkeys([(0,) * len(programs), grown]):
            expected = outcome(run_all, growths)
            for backend.interprets in (True, False):
                try:
                    assert_same(outcome(compiled, growths), expected, rtol=0, atol=0)
                except AssertionError as difference:
                    side = "the interpreter" if backend.interprets else "the C"
                    raise AssertionError(
                        f"{side} differs from eager, with growth {growths}: {difference}"
                    ) from difference
