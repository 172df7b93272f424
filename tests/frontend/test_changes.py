"""Something that the code read changes, between two calls or between two processes that share a cache."""

import builtins
import os
import sys
import textwrap
import types

import pytest
import torch
import torch.nn.functional as F

import lampwork as lw
from tests.frontend.scenarios import ROUTES
from tests.versions import METACLASS_GETATTR_GIVES_NONE

PRELUDE = """
import abc, builtins, collections, collections.abc, dataclasses, enum, functools, math, os, string, sys, typing
import torch, torch.nn.functional as F
def attempt(read, otherwise):
    try:
        return read()
    except (AttributeError, KeyError, NameError, TypeError):
        return otherwise
"""
MADE = "class A:\n    def get(self): return {}\n"

# What is there at first, the change, and an expression whose value it changes. `patch` is pytest's monkeypatch.
CHANGES = {
    "unset variable": ("", "patch.setenv('GAIN', '3')", "int(os.getenv('GAIN', '2'))"),
    "set variable": ("patch.setenv('GAIN', '2')", "patch.setenv('GAIN', '3')", "int(os.getenv('GAIN'))"),
    "deleted variable": ("patch.setenv('GAIN', '2')", "patch.delenv('GAIN')", "int(os.environ.get('GAIN', '3'))"),
    "variable that is asked after": ("", "patch.setenv('GAIN', '')", "'GAIN' in os.environ"),
    "variable in a try": ("", "patch.setenv('GAIN', '3')", "int(attempt(lambda: os.environ['GAIN'], 2))"),
    "size of the environment": ("", "patch.setenv('GAIN', '3')", "len(os.environ)"),
    "absent from a module": ("", "patch.setattr(string, 'GAIN', 3, False)", "getattr(string, 'GAIN', 2)"),
    "absent from torch": ("", "patch.setattr(torch, 'GAIN', 3, False)", "hasattr(torch, 'GAIN')"),
    "absent from a class": ("class A: pass", "A.gain = 3", "getattr(A, 'gain', 2)"),
    "absent from a new object": ("class A: pass", "A.gain = 3", "getattr(A(), 'gain', 2)"),
    "absent from a base": ("class B: pass\nclass A(B): pass", "B.gain = 3", "hasattr(A(), 'gain')"),
    "absent from an object": ("class A: pass\na = A()", "a.gain = 3", "attempt(lambda: a.gain, 2)"),
    "absent from a layer": ("a = torch.nn.ReLU()", "a.gain = 3", "attempt(lambda: a.gain, 2)"),
    "absent from a function": ("def a(): pass", "a.gain = 3", "getattr(a, 'gain', 2)"),
    "absent from a dict": ("d = {}", "d['gain'] = 3", "attempt(lambda: d['gain'], 2)"),
    "absent from a dict's get": ("d = {'a': 1}", "d['gain'] = 3", "d.get('gain', 2)"),
    "absent from vars": ("class A: pass\na = A()", "a.gain = 3", "vars(a).get('gain', 2)"),
    "absent from a class's vars": ("class A: pass", "A.gain = 3", "'gain' in vars(A)"),
    "absent from globals": ("", "GAIN = 3", "globals().get('GAIN', 2)"),
    "absent from sys.modules": ("", "patch.setitem(sys.modules, 'gain', string)", "'gain' in sys.modules"),
    "absent from a set": ("s = {1}", "s.add(2)", "2 in s"),
    "absent from Tensor": ("", "patch.setattr(torch.Tensor, 'gain', 3, False)", "getattr(x, 'gain', 2)"),
    "absent from a tensor": ("t = torch.ones(1)", "t.gain = 3", "getattr(t, 'gain', 2)"),
    "attribute of a tensor": ("t = torch.ones(1)\nt.gain = 2", "t.gain = 3", "t.gain"),
    "computed name": ("class A: pass", "A.gain1 = 3", "getattr(A(), f'gain{x.dim()}', 2)"),
    "one name for another": ("class A: other = 1", "del A.other\nA.gain = 3", "getattr(A(), 'gain', 2)"),
    "over __getattr__": ("class A:\n def __getattr__(s, n): return 2\na = A()", "a.gain = 3", "a.gain"),
    "over a class attribute": ("class A: gain = 2\na = A()", "a.gain = 3", "a.gain"),
    "over a method": (MADE.format(2) + "a = A()", "a.get = lambda: 3", "a.get()"),
    "over a base's attribute": ("class B: gain = 2\nclass A(B): pass\na = A()", "A.gain = 3", "a.gain"),
    "over a base's method": (MADE.format(2) + "class B(A): pass", "B.get = lambda s: 3", "B().get()"),
    "class attribute of a new object": ("class A: gain = 2", "A.gain = 3", "A().gain"),
    "by type()": ("class A: gain = 2", "A.gain = 3", "type(A()).gain"),
    "by __class__": ("class A:\n gain = 2\n def get(s): return __class__.gain", "A.gain = 3", "A().get()"),
    "by a class method": ("class A:\n g = [2]\n @classmethod\n def get(c): return c.g[0]", "A.g[0] = 3", "A().get()"),
    "by super": (
        MADE.format(2) + "class B(A):\n def get(s): return super().get()",
        "A.get = lambda s: 3",
        "B().get()",
    ),
    "method of a new object": (MADE.format(2), "A.get = lambda s: 3", "A().get()"),
    "property of a new object": ("class A: g = property(lambda s: 2)", "A.g = property(lambda s: 3)", "A().g"),
    "constructor": ("class A:\n def __init__(s): s.g = 2", "A.__init__ = lambda s: setattr(s, 'g', 3)", "A().g"),
    "default of a method": ("class A:\n def get(s, g=2): return g", "A.get.__defaults__ = (3,)", "A().get()"),
    "list in a method's closure": (
        "def make(g):\n class A:\n  def get(s): return g[0]\n return A\ng = [2]\nA = make(g)",
        "g[0] = 3",
        "A().get()",
    ),
    "cell of a method": (
        "def make(g):\n class A:\n  def get(s): return g\n return A\nA = make(2)",
        "A.get.__closure__[0].cell_contents = 3",
        "A().get()",
    ),
    "sign of a zero": ("G = 0.0", "G = -0.0", "torch.ones(1).copysign(G)"),
    "partial": ("p = functools.partial(lambda g: g, g=2)", "p.keywords['g'] = 3", "p()"),
    "frozen dataclass": (
        "@dataclasses.dataclass(frozen=True)\nclass A: g: list\na = A([2])",
        "a.g[0] = 3",
        "a.g[0]",
    ),
    "added __bool__": ("class A: pass\na = A()", "A.__bool__ = lambda s: False", "2 if a else 3"),
    "added __len__": ("class A: pass\na = A()", "A.__len__ = lambda s: 0", "2 if a else 3"),
    "added __eq__": ("class A: pass\na, b = A(), A()", "A.__eq__ = lambda s, o: True", "a == b"),
    "added __getattr__": ("class A: pass\na = A()", "A.__getattr__ = lambda s, n: 3", "attempt(lambda: a.g, 2)"),
    "added __getattribute__": (
        "class A: g = 2",
        "A.__getattribute__ = lambda s, n: 3 if n == 'g' else object.__getattribute__(s, n)",
        "A().g",
    ),
    "added __contains__": (
        "class A:\n def __iter__(s): return iter([1])\na = A()",
        "A.__contains__ = lambda s, k: False",
        "1 in a",
    ),
    "deleted __bool__": ("class A:\n def __bool__(s): return False\na = A()", "del A.__bool__", "2 if a else 3"),
    "replaced __add__": ("class A:\n def __add__(s, o): return 2", "A.__add__ = lambda s, o: 3", "A() + 1"),
    "metaclass attribute": ("class M(type): g = 2\nclass A(metaclass=M): pass", "M.g = 3", "A.g"),
    "metaclass property": (
        "G = 2\nclass M(type): g = property(lambda c: G)\nclass A(metaclass=M): pass",
        "G = 3",
        "A.g",
    ),
    "metaclass __getattr__": (
        "G = 2\nclass M(type):\n def __getattr__(c, n):\n  if n == 'g': return G\n  raise AttributeError\n"
        "class A(metaclass=M): pass",
        "G = 3",
        "A.g",
    ),
    "metaclass __call__": (
        "G = 2\nclass M(type):\n def __call__(c): return G\nclass A(metaclass=M): pass",
        "G = 3",
        "A()",
    ),
    "metaclass __len__": (
        "G = 2\nclass M(type):\n def __len__(c): return G\nclass A(metaclass=M): pass",
        "G = 3",
        "len(A)",
    ),
    "metaclass __instancecheck__": (
        "G = False\nclass M(type):\n def __instancecheck__(c, o): return G\nclass A(metaclass=M): pass",
        "G = True",
        "isinstance(1, A)",
    ),
    "abstract base": ("class B(abc.ABC): pass\nclass A: pass\na = A()", "B.register(A)", "isinstance(a, B)"),
    "abstract base of a builtin": ("class B(abc.ABC): pass", "B.register(int)", "isinstance(1, (str, B))"),
    "abstract base of Tensor": ("class B(abc.ABC): pass", "B.register(torch.Tensor)", "isinstance(x, B)"),
    "abstract superclass": ("class A: pass", "collections.abc.Sequence.register(A)", "issubclass(A, typing.Sequence)"),
    "protocol": (
        "@typing.runtime_checkable\nclass P(typing.Protocol): g: int\nclass A: pass\na = A()",
        "a.g = 1",
        "isinstance(a, P)",
    ),
    "enum by name": ("E = enum.IntEnum('E', {'A': 2})", "E = enum.IntEnum('E', {'A': 3})", "int(E['A'])"),
    "enum by value": ("E = enum.Enum('E', 'A BB')", "E = enum.Enum('E', 'BB A')", "len(E(1).name)"),
    "enum's value": ("E = enum.Enum('E', {'A': 2})", "E = enum.Enum('E', {'A': 3})", "E.A.value"),
    "enum's members": ("E = enum.Enum('E', 'A B')", "E = enum.Enum('E', 'A B C')", "len([m for m in E])"),
    "enum's attribute": ("E = enum.Enum('E', 'A')\nE.A.g = 2", "E.A.g = 3", "E['A'].g"),
    "enum's list": ("E = enum.Enum('E', {'A': [2]})", "E.A.value[0] = 3", "E['A'].value[0]"),
    "shadowed builtin": ("", "abs = lambda n: 3", "abs(-2)"),
    "shadowed in a helper": ("def helper(): return max(1, 2)", "max = min", "helper()"),
    "no longer shadowed": ("abs = lambda n: 3", "del abs", "abs(-2)"),
    "patched builtin": ("patch.setattr(builtins, 'gain', lambda: 2, False)", "builtins.gain = lambda: 3", "gain()"),
    "patched math": ("", "patch.setattr(math, 'gamma', lambda n: 5)", "math.gamma(3)"),
    "constant of a module": ("", "patch.setattr(string, 'digits', '01')", "len(string.digits)"),
    "patched Tensor method": ("", "patch.setattr(torch.Tensor, 'sinc', lambda t: t * 3)", "(x * 2).sinc()"),
    "patched operator": ("", "patch.setattr(torch.Tensor, '__matmul__', lambda t, u: t * 3)", "x @ x"),
    "state of a patched method": (
        "g = [2]\npatch.setattr(torch.Tensor, 'sinc', lambda t: t * g[0])",
        "g[0] = 3",
        "(x * 2).sinc()",
    ),
    "patched torch function": ("", "patch.setattr(torch, 'sinc', lambda t: t * 3)", "torch.sinc(x)"),
    "one torch function for another": ("", "patch.setattr(torch, 'sinc', torch.cos)", "torch.sinc(x)"),
    "patched functional": ("", "patch.setattr(F, 'softsign', F.relu)", "F.softsign(x)"),
    "patched under a layer": ("a = torch.nn.Softsign()", "patch.setattr(F, 'softsign', lambda t: t)", "a(x)"),
    "patched under a functional": ("", "patch.setattr(torch, 'selu', lambda t: t * 3)", "F.selu(x)"),
    "imported torch function": ("from torch import sinc", "sinc = torch.cos", "sinc(x)"),
    "torch's setting": (
        "",
        "patch.setattr(torch.backends.mha, '_is_fastpath_enabled', False)",
        "torch.backends.mha.get_fastpath_enabled()",
    ),
    "flag of a backend": (
        "",
        "patch.setattr(torch.backends.cudnn, 'benchmark', True)",
        "torch.backends.cudnn.benchmark",
    ),
    "under allow_in_graph": ("G = 2\n@torch.compiler.allow_in_graph\ndef a(t): return t * G", "G = 3", "a(x)"),
    "state under allow_in_graph": (
        "g = [2]\n@torch.compiler.allow_in_graph\ndef a(t): return t * g[0]",
        "g[0] = 3",
        "a(x)",
    ),
    "cleared cache": ("G = 2\n@functools.cache\ndef a(): return G", "G = 3\na.cache_clear()", "a()"),
}


def load(patch, before, expression):
    module = types.ModuleType("changing")
    patch.setitem(sys.modules, "changing", module)
    module.patch = patch
    source = f"{PRELUDE}\n{before}\ndef function(x): return x * ({expression})"
    exec(compile(textwrap.dedent(source), "changing.py", "exec"), vars(module))
    return module


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", CHANGES)
def test_between_two_calls(name, route, monkeypatch):
    if (name, route) == ("metaclass __getattr__", "torch.compile") and METACLASS_GETATTR_GIVES_NONE:
        pytest.skip("Dynamo raises before it calls a backend")
    before, change, expression = CHANGES[name]
    module, x = load(monkeypatch, before, expression), torch.ones(1)
    fast = ROUTES[route](module.function, backend="eager")
    first = [fast(x).item() for _ in range(4)][-1]
    assert first == module.function(x).item()
    exec(change, vars(module))
    assert fast(x).item() == module.function(x).item() != first


@pytest.mark.parametrize("name", CHANGES)
def test_between_two_processes(name):
    """The module is made anew, and all that is left of the first run is the cache."""
    before, change, expression = CHANGES[name]
    results, x = [], torch.ones(1)
    for edit in ("", change):
        with pytest.MonkeyPatch.context() as patch:
            lw.reset()
            module = load(patch, before, expression)
            exec(edit, vars(module))
            results.append(lw.compile(module.function)(x).item())
            assert results[-1] == pytest.approx(module.function(x).item())
    assert results[0] != results[1]


def test_a_change_that_the_code_did_not_see_needs_no_graph(monkeypatch):
    module = load(monkeypatch, "class A: pass\na = A()", "getattr(a, 'gain', 2) + int(os.getenv('GAIN', abs(1)))")
    fast = lw.compile(module.function, fullgraph=True)
    fast(torch.ones(1))
    exec("A.other = 1\nunrelated = 2\npatch.setenv('OTHER', '1')", vars(module))
    with lw.no_recompile():
        assert fast(torch.ones(1)).item() == 3


def test_explain_names_the_change_and_the_cache_holds_no_variable(monkeypatch, tmp_path):
    monkeypatch.setenv("TOKEN", "a-secret-value")
    fast = lw.compile(lambda x: F.relu(x) * bool(os.getenv("TOKEN")) * builtins.abs(2), cache_dir=tmp_path)
    fast(torch.ones(1))
    assert not any(b"a-secret-value" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    monkeypatch.setenv("TOKEN", "")
    fast(torch.ones(1))
    assert [cause.reason for cause in lw.explain(fast).recompiles] == ["the environment variable TOKEN changed"]


WIDTH = [2]


@torch.library.custom_op("semantics::widen", mutates_args=())
def widen(x: torch.Tensor) -> torch.Tensor:
    return x.repeat(WIDTH[0])


widen.register_fake(lambda x: x.new_empty(len(x) * WIDTH[0]))


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("use", [lambda x: widen(x) + 1, lambda x: x * len(widen(x))], ids=["its values", "its size"])
def test_what_a_fake_kernel_reads(use, restarts):
    fast = lw.compile(use)
    for WIDTH[0] in (2, 3):
        if restarts:
            lw.reset()
        assert fast(torch.ones(1)).tolist() == use(torch.ones(1)).tolist()
