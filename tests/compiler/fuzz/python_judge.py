"""Tells a random Python program's story twice, in eager and compiled, and compares all that could be observed."""

import random
import sys
import types
import warnings

import pytest
import torch

import lampwork as lw
from tests.compiler.fuzz.python_programs import PRELUDE, RESTART, generate
from tests.frontend.scenarios import assert_same


def load(name, text, changes, patch):
    module = types.ModuleType(name)
    patch.setitem(sys.modules, name, module)
    module.patch = patch
    exec(compile(PRELUDE + text, "fuzzed.py", "exec"), vars(module))
    for change in changes:
        exec(change, vars(module))
    return module


def observe(module, function, call):
    """The gradient passes through a hook on the first result, which feeds the second."""
    try:
        a, b, k = function(torch.tensor(call.x).float(), call.n, torch.tensor([call.index]))
        if a.requires_grad and not a.is_leaf:
            a.register_hook(lambda grad: None if grad is None else grad * 3)
        module.G += 1
        grads = torch.autograd.grad(b.sum(), module.weight, allow_unused=True) if b.requires_grad else None
        module.G -= 1
        result = a.detach().clone(), b.detach().clone(), k, grads
    except Exception as error:
        result = type(error).__name__
    state = module.G, list(module.log), dict(module.table), module.state.clone(), module.box.count, module.Box.gain
    return result, state, module.accumulate(0), torch.is_grad_enabled(), torch.rand(1), random.random()


def tell(name, program, wrap):
    """After a restart there is a new module with the changes so far, and all that is left of the old is the cache."""
    torch.manual_seed(0), random.seed(0)
    with pytest.MonkeyPatch.context() as patch:
        changes, seen = [], []
        module = load(name, program.text, changes, patch)
        function = wrap(module.function)
        for event in program.story:
            if event == RESTART:
                module = load(name, program.text, changes, patch)
                function = wrap(module.function)
            elif isinstance(event, str):
                changes.append(event)
                exec(event, vars(module))
            else:
                seen.append(observe(module, function, event))
        return seen


def check(seed):
    """The C compiler takes most of the time, above all with gradients, so most programs run their graphs in torch."""
    trains = seed % 2 == 1
    program, backend = generate(seed, trains), "native" if seed % 10 == 0 or seed % 50 == 1 else "eager"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = tell(f"fuzzed_{seed}", program, lambda function: function)
        actual = tell(f"fuzzed_{seed}", program, lw.compile(backend=backend))
    try:
        assert_same(actual, expected)
    except AssertionError as error:
        raise AssertionError(f"Seed {seed}, {backend}:\n{program.text}\n{program.story}\n{error}") from None
