"""Random Python around the operators: control flow, exceptions, side effects, hooks, and state that changes.

A program is the text of a module, and a story: calls of its `function`, changes between them, and restarts.
"""

import random
import textwrap
from typing import NamedTuple

PRELUDE = """
import abc, contextlib, enum, functools, math, os, random, torch
G, log, table, state = 2, [], {"a": 1}, torch.zeros(3)
weight, layer = torch.ones(3), torch.nn.Hardtanh(-50, 50)
Level = enum.IntEnum("Level", {"LOW": 1, "HIGH": 3})
class Base(abc.ABC): pass
class Box:
    gain = 2
    def __init__(self): self.count = 0
    def bump(self, by=1):
        self.count += by
        log.append(self.count)
        return self.count
    @property
    def twice(self): return 2 * self.gain
    def __enter__(self): log.append("in")
    def __exit__(self, kind, *_):
        log.append(kind and kind.__name__)
        return kind is IndexError
box = Box()
def counter():
    total = 0
    def add(by):
        nonlocal total
        total += by
        return total
    return add
accumulate = counter()
@functools.cache
def cached(key): return key + G
def stages(x):
    try:
        yield x + 1
        log.append("resumed")
        yield x * 2
    finally:
        log.append("closed")
class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x): return x * 1
    @staticmethod
    def backward(context, grad): return grad * -G
"""

NUMBERS = [
    *("1", "2", "k", "k", "n % 5", "n * n % 7", "G", "box.gain", "box.count", "box.twice", "Box().gain", "len(log)"),
    *("getattr(box, 'extra', 1)", "getattr(Box(), 'extra', 1)", "table.get('b', 3)", "len(table)", "abs(-2)"),
    *("int(os.getenv('FUZZ_GAIN', '2'))", "int(Level['HIGH'])", "isinstance(box, Base) + 1", "(2 if box else 3)"),
    *("cached(1)", "[m for m in set([9, 1, 18])][0]", "int(math.sqrt(n - 2)) % 9", "6 // (n - 3)"),
    *("accumulate(1)", "box.bump()", "Box().bump()"),
]
RARE_NUMBERS = ["random.randint(1, 9)", "int(a.sum().item()) % 5", "hash('text') % 3", "table['b']"]
TENSORS = [
    *("{t} + {t}", "{t} - {t}", "{t} * {k}", "{t} + {k}", "{t}.flip(0)", "{t}.relu()", "layer({t})", "{t} + state"),
    *("{t}[ids] + {t}", "{t} * weight", "{t} + torch.randint(9, (3,))", "sum({t} * m for m in range(2))"),
]
RARE_TENSORS = ["{t}[x > 1] + {t}", "next(stages({t}))", "sum(stages({t}))", "Reverse.apply({t})"]
EFFECTS = [
    *("log.append({k})", "log.append({t}.detach() * 1)", "G = {k}", "box.count = {k}", "table['b'] = {k}"),
    *("state.add_({t}.detach())", "state[ids] = {k} * 1.0", "table.pop('b', None)", "Box.gain = {k}", "x[ids]"),
]
CONDITIONS = ["{k} > 2", "{k} % 2", "n == 2", "'b' in table", "hasattr(box, 'extra')"]
CHANGES = [
    *("G += 1", "box.gain = 5", "Box.gain += 1", "box.extra = 4", "Box.extra = 6", "table['b'] = 7", "table.clear()"),
    *("patch.setenv('FUZZ_GAIN', '3')", "Base.register(Box)", "Box.__bool__ = lambda self: False", "abs = lambda _: 4"),
    *("Level = enum.IntEnum('Level', {'HIGH': 5})", "cached.cache_clear()", "Box.bump.__defaults__ = (2,)"),
    *("Box.twice = property(lambda self: 9)", "log.clear()", "state = torch.ones(3)"),
    "layer.register_forward_hook(lambda module, inputs, output: (log.append('hook'), output + 1)[1])",
    "layer.register_forward_pre_hook(lambda module, inputs: inputs[0] * 2)",
    "patch.setattr(torch.Tensor, 'relu', lambda self: -self)",
]
RESTART = "restart"


class Call(NamedTuple):
    n: int
    index: int
    x: tuple[int, int, int]


class Program(NamedTuple):
    text: str
    story: list[Call | str]


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def pick(self, usual, rare=()):
        """The rare ones break the graph, after which less is compiled."""
        template = self.random.choice(rare if rare and self.random.random() < 0.08 else usual)
        while "{t}" in template or "{k}" in template:
            template = template.replace("{t}", self.random.choice("aabx"), 1)
            template = template.replace("{k}", f"({self.pick(NUMBERS, RARE_NUMBERS)})", 1)
        return template

    def block(self, depth, is_in_loop=False):
        statements = [self.statement(depth, is_in_loop) for _ in range(self.random.randint(1, 2 if depth else 4))]
        return textwrap.indent("\n".join(statements), "    ")

    def statement(self, depth, is_in_loop):
        def inner(loops=is_in_loop):
            return self.block(depth + 1, loops)

        kind = self.random.choices(
            ["tensor", "number", "effect", "leave", "compound"], [6, 1, 4, depth, 4 - 2 * depth]
        )[0]
        if kind == "tensor":
            return f"{self.random.choice('ab')} = {self.pick(TENSORS, RARE_TENSORS)}"
        if kind == "number":
            return f"k = {self.pick(NUMBERS, RARE_NUMBERS)}"
        if kind == "effect":
            return self.pick(EFFECTS)
        if kind == "leave":
            ways = ["return a, b + a, k", "raise KeyError(k)", *(["break", "continue"] * is_in_loop)]
            return f"if {self.pick(CONDITIONS)}: {self.random.choice(ways)}"
        forms = [
            lambda: f"if {self.pick(CONDITIONS, ['a.sum() > 3'])}:\n{inner()}\nelse:\n{inner()}",
            lambda: f"for _ in range({self.random.choice(['2', 'G % 3'])}):\n{inner(True)}",
            lambda: f"try:\n{inner()}\nexcept (IndexError, KeyError, ValueError, ArithmeticError):\n{inner()}",
            lambda: f"try:\n{inner()}\nfinally:\n{inner(False)}",
            lambda: (
                f"with {self.random.choice(['box', 'torch.no_grad()', 'contextlib.suppress(IndexError)'])}:\n{inner()}"
            ),
        ]
        return self.random.choice(forms)()

    def call(self):
        choose = self.random.choice
        return Call(
            choose([2, 2, 2, 4, 4, 3, 1, 2**40]), choose([0, 1, 2, 9]), choose([(2, 3, 4), (0, 1, 2), (2, 0, 3)])
        )

    def program(self, trains):
        text = f"def function(x, n, ids):\n    global G\n    a, b, k = x * weight, x + 1, 1\n{self.block(0)}\n"
        text += "    return a, b + a, k\n"
        # A change to something that the function does not mention would show nothing.
        words = {"Box": "ox", "box": "ox", "patch.setenv": "FUZZ", "patch.setattr": "relu", "Base": "Base"}
        mentioned = [
            change
            for change in CHANGES
            if next((word for start, word in words.items() if change.startswith(start)), change[:3].strip()) in text
        ]
        story = [self.call()]
        for _ in range(2):
            story += [self.random.choice(mentioned or CHANGES)] * (self.random.random() < 0.7)
            story += [RESTART] * (self.random.random() < 0.3)
            story.append(self.call() if self.random.random() < 0.6 else story[0])
        return Program(text + f"weight.requires_grad_({trains})\n", story)


def generate(seed, trains):
    return _Writer(seed).program(trains)
