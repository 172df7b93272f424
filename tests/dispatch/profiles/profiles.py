"""What the tests of profiles share."""

import torch
from torch.testing import assert_close

import lampwork as lw


def double(x):
    return x * 2


def graphs(fast, *shapes, like=None, device="cpu"):
    """How many graphs it takes to call `fast` at these shapes."""
    before = lw.counters.graphs
    for x in (torch.randn(shape, device=device) for shape in shapes):
        assert_close(fast(x), (like or fast.__wrapped__)(x))
    return lw.counters.graphs - before


def run_job(*shapes, function=double, device="cpu", **options):
    lw.reset()
    return graphs(lw.compile(function, **options), *shapes, device=device)


def imported(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    scope = {"__name__": path.stem}
    exec(compile(text, str(path), "exec"), scope)
    return scope
