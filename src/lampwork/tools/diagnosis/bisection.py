"""`bisect`: from a wrong result to its first operator, the stage to blame, and a script that shows it."""

from __future__ import annotations

import dataclasses
import os
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx

from lampwork.dispatch.api import compile, make_request
from lampwork.dispatch.backends.choice import backend_for, own_target
from lampwork.dispatch.backends.native import NativeBackend
from lampwork.dispatch.pieces.compiling import around_obstacles
from lampwork.frontend.aten.fake_run import source_line
from lampwork.frontend.dynamo.records import Call
from lampwork.store.files import unused_path
from lampwork.support import config
from lampwork.tools.diagnosis.blame import blame
from lampwork.tools.diagnosis.comparison import compare, copied, observe, observe_with_buffers, tolerance_for
from lampwork.tools.diagnosis.excerpts import Excerpt, Steps
from lampwork.tools.diagnosis.reproducer import write_reproducer

_AFRESH: dict[str, Any] = {"enabled": True, "cache": False, "job_id": None, "remote": None}
_SHAPING_CODE = ("backend", "freeze", "quantize", "cpu_target", "cc")


@dataclass(frozen=True)
class Finding:
    difference: str
    """How the model's result differs from eager's."""
    culprit: str
    """"capture", "lowering", the name of a pass, "fusion", "code generation", the code for a target, or a backend."""
    operator: str | None = None
    """The first whose result differs. None if no graph is wrong when it runs by itself."""
    line: str = ""
    reproducer: Path | None = None

    def __str__(self) -> str:
        rows = {
            "Difference": self.difference,
            "First differing operator": self.operator,
            "Line": self.line,
            "To blame": self.culprit,
            "Reproducer": self.reproducer,
        }
        return "\n".join(f"{title}: {value}" for title, value in rows.items() if value)


def bisect(
    model: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    path: str | os.PathLike[str] | None = None,
    tolerance: float | None = None,
    **compile_arguments: Any,
) -> Finding | None:
    """Finds why an eager model gives another result when it is compiled, or returns None if it does not.

    path: of the script that reproduces it, by default a new file in this folder. Its tensors go beside it, in `.pt`.
    tolerance: the difference that is only rounding, over a tensor's largest magnitude. By default that of the dtypes.
    compile_arguments: as for `compile`.
    """
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of the model's arguments, not a {type(args).__name__}")
    if path is not None and not (Path(path).suffix == ".py" and Path(path).parent.is_dir()):
        raise ValueError(f"path must be a .py file in a folder that exists, not {os.fspath(path)!r}")
    arguments = compile_arguments | _AFRESH | {"inplace": False}
    request, call = make_request(**arguments), Call(model, tuple(args), dict(kwargs or {}))
    tolerance = tolerance_for(call, tolerance)

    expected = observe_with_buffers(call, model)
    if (
        difference := compare(observe_with_buffers(call, compile(model, **arguments)), expected, tolerance).difference
    ) is None:
        return None
    graphs: list[Steps] = []
    uncompiled: dict[str, Any] = {"backend": _recording(graphs), "quantize": None}
    captured = compile(model, **arguments | uncompiled)
    if compare(observe_with_buffers(call, captured), expected, tolerance).difference:
        return Finding(difference, "capture")

    search = _Search(request.options, bool(request.dynamic), tolerance)
    if (excerpt := next(filter(None, map(search.smallest_wrong_excerpt, graphs)), None)) is None:
        return Finding(difference, "the way that graphs are called, since each is right by itself")
    last = excerpt.nodes[-1]
    operator = getattr(last.target, "__name__", str(last.target))
    finding = Finding(difference, search.culprit(excerpt), operator, str(source_line(last) or ""))
    script = unused_path("lampwork_reproducer", ".py", ".pt") if path is None else Path(path)
    headline = f"Lampwork differs from eager at {operator}. To blame: {finding.culprit}."
    write_reproducer(script, excerpt, headline, search.arguments, tolerance)
    return dataclasses.replace(finding, reproducer=script)


def _recording(graphs: list[Steps]) -> Callable[..., Any]:
    """A backend that runs graphs in torch, and keeps each call's arguments as they came."""

    def backend(graph: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            kept = copied([x.detach() if isinstance(x, torch.Tensor) else x for x in arguments])
            graphs.append(Steps(graph, kept))
            return graph.forward(*arguments)

        return run

    return backend


class _Search:
    def __init__(self, options: config.Options, dynamic: bool, tolerance: float) -> None:
        self.options, self.dynamic, self.tolerance = options, dynamic, tolerance
        plain = config.Options()
        chosen = {name: value for name in _SHAPING_CODE if (value := getattr(options, name)) != getattr(plain, name)}
        self.arguments = {"dynamic": dynamic, "cache": False, **chosen}

    def smallest_wrong_excerpt(self, steps: Steps) -> Excerpt | None:
        """The end is the first at which anything is wrong. The start is then brought as near as it can be."""

        def between(start: int, end: int, values: Mapping[fx.Node, Any]) -> Excerpt:
            nodes = steps.nodes[start:end]
            return steps.excerpt(nodes, [node for node in nodes if steps.last_use[node] >= end], values)

        ends = steps.cuts[1:]
        if not ends or not self.differs(between(0, ends[-1], steps.given)):
            return None
        end = ends[bisect_left(ends[:-1], True, key=lambda end: self.differs(between(0, end, steps.given)))]
        starts, back = [cut for cut in steps.cuts if cut < end], 1
        while back < len(starts):
            excerpt = between(starts[-back], end, _values_at(steps, starts[-back]))
            if self.differs(excerpt):
                return excerpt
            back += (back + 3) // 4
        return between(0, end, steps.given)

    def differs(self, excerpt: Excerpt, **overrides: Any) -> bool:
        def outcome(prepare: Callable[[Any], Any]) -> Any:
            weights = copied(excerpt.weights)
            return observe(Call(prepare(excerpt.module(weights)), excerpt.inputs, {})), weights

        actual = outcome(lambda module: compile(module, **_AFRESH | self.arguments | overrides))
        return compare(actual, outcome(lambda module: module), self.tolerance).difference is not None

    def culprit(self, excerpt: Excerpt) -> str:
        def differs_under(compiler: NativeBackend) -> bool:
            cutting = around_obstacles(lambda graph, inputs, _: compiler.for_graph(graph, inputs))
            return self.differs(excerpt, quantize=None, backend=lambda fx, xs: cutting(fx, xs, compiler.options).run)

        found = (x.device for x in (*excerpt.inputs, *excerpt.weights.values()) if isinstance(x, torch.Tensor))
        devices = sorted(set(found), key=lambda device: device.type == "cpu")
        if (backend := backend_for(devices, self.options)) not in ("native", "triton"):
            return f"the backend {getattr(backend, '__name__', backend)}"
        return blame(differs_under, own_target(devices, self.options), self.options)


def _values_at(steps: Steps, cut: int) -> dict[fx.Node, Any]:
    """Eager's, of whatever the later nodes read."""
    values, live = copied(list(steps.given.values())), steps.live_at(cut)
    given = dict(zip(steps.given, values, strict=True))
    prefix = steps.excerpt(steps.nodes[:cut], live, given)
    with torch.no_grad(), torch.random.fork_rng(devices=()):
        return given | dict(zip(live, prefix.module(prefix.weights)(*prefix.inputs), strict=True))
