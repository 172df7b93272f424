"""A program in which four threads call compiled code, while others change what it guards.

It runs in a process of its own, since its failure may be a crash, and since an import anywhere can turn the GIL on.
"""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.testing import assert_close

import lampwork as lw
from lampwork.dispatch.entries.interpreter import Instruction as Step
from lampwork.dispatch.entries.interpreter import Interpreter, extension
from lampwork.support.config import resolve

CALLERS = 4
X = torch.randn(3, 8)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gains, self.shifts = nn.Linear(8, 8), {"a": 2.5, "b": 0.5}, [1.5]

    def forward(self, x):
        for gain in self.gains.values():
            x = x * gain
        return self.linear(x) + self.shifts[0]


def side_by_side(call, times, *changes):
    """Each change is made again and again, by a thread of its own, for as long as the calls last."""
    start, done = threading.Barrier(CALLERS + len(changes)), threading.Event()

    def keep_calling():
        start.wait()
        with torch.no_grad():
            for _ in range(times):
                call()

    def keep_changing(change):
        start.wait()
        with torch.no_grad():
            while not done.is_set():
                change()

    with ThreadPoolExecutor(start.parties) as pool:
        changers = [pool.submit(keep_changing, change) for change in changes]
        try:
            for caller in [pool.submit(keep_calling) for _ in range(CALLERS)]:
                caller.result()
        finally:
            done.set()
        for changer in changers:
            changer.result()


def compiled():
    fast = lw.compile(model := Model(), backend="native", recompile_limit=64)
    with torch.no_grad():
        expected = model(X)
    side_by_side(lambda: assert_close(fast(X), expected), 2)  # all four meet the first trace
    extension.wait()
    assert extension.module, extension.obstacle

    def call():
        assert torch.allclose(fast(X), expected, atol=1e-5)

    return model, fast, call


def calls():
    side_by_side(compiled()[2], 20_000)


def changes():
    """Each object is replaced by an equal one, so that the old one is freed and every answer stays right."""
    model, _, call = compiled()

    def change():
        model.gains["a"], model.shifts = float("2.5"), [float("1.5")]
        model.gains = dict(model.gains)
        model.linear.bias = nn.Parameter(model.linear.bias.clone())

    side_by_side(call, 5_000, change)


def recompiles():
    model, fast, call = compiled()
    ranks = iter(range(3))

    def recompile():
        with contextlib.suppress(StopIteration):
            x = torch.randn(*[2] * (2 + next(ranks)), 8)
            assert_close(fast(x), model(x))
            lw.reset()

    with lw.options(cache=False):
        side_by_side(call, 5_000, recompile)


def tables():
    """The interpreter alone, which is then most of the time, on a dict that is resized and whose items are freed."""
    table, keys = {"item": [1]}, ("item",)
    constants = [dict.__getitem__, "item", lambda found, expected: tuple(found.copy()) == expected, keys]
    guards = [Step("keys_are", -3, (0, -4), -1), Step("dict_item", -1, (0, -2), 3)]
    walk, found = Interpreter(guards, [], constants, 3), set()
    extension.build(resolve())
    assert extension.module, extension.obstacle

    def call():
        if isinstance(item := walk.run(table, (), {}), list):
            found.add(tuple(item))

    def replace():
        table["item"] = [1]

    def resize():
        table.update(dict.fromkeys(range(9)))
        for number in range(9):
            del table[number]

    side_by_side(call, 200_000, replace)
    side_by_side(call, 200_000, replace, resize)
    assert found == {(1,)}


if __name__ == "__main__":
    sys.modules["triton"] = None  # Dynamo imports it wherever it is installed, and it turns the GIL on
    globals()[sys.argv[1]]()
    assert not sys._is_gil_enabled()
