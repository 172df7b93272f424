"""The script that shows a wrong result, and beside it the tensors that it needs."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lampwork.tools.diagnosis.excerpts import Excerpt

_SCRIPT = """\
# {headline}
# This raises AssertionError for as long as that is so. Import any custom operators that it calls.

from pathlib import Path

import lampwork as lw
from lampwork.testing import assert_close
{source}

def run(prepare):
    weights, inputs = torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)
    torch.manual_seed(0)
    with torch.no_grad():
        return {{"result": prepare(Excerpt(weights))(*inputs), "inputs": inputs, "weights": weights}}


if __name__ == "__main__":
    compiled = run(lambda module: lw.compile(module{arguments}))
    assert_close(compiled, run(lambda module: module), tolerance={tolerance!r})
"""


def write_reproducer(
    path: Path, excerpt: Excerpt, headline: str, arguments: Mapping[str, Any], tolerance: float
) -> None:
    """`arguments` are for `compile`. A backend that is a function cannot be written down, and is left out."""
    keywords = "".join(f", {name}={value!r}" for name, value in arguments.items() if not callable(value))
    torch.save((excerpt.weights, excerpt.inputs), path.with_suffix(".pt"))
    script = _SCRIPT.format(headline=headline, source=excerpt.source, arguments=keywords, tolerance=tolerance)
    path.write_text(script, "utf-8", errors="backslashreplace")
