"""`lampwork accuracy`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from lampwork.cli.models import Model
from lampwork.cli.scripts import import_function
from lampwork.cli.terminal import Announce, BadInput, Outcome, Row, in_bytes, refusing
from lampwork.support.calls import as_arguments
from lampwork.support.errors import LampworkError
from lampwork.tools.diagnosis.accuracy import Error, measure_cost


def accuracy(
    announce: Announce,
    model: Model,
    format: str,
    inputs: str | None,
    calibration: str | None,
    keep_float: Sequence[str],
) -> Outcome:
    module, args, kwargs = model.call
    if not isinstance(module, nn.Module) or model.program:
        raise BadInput("only a module whose layers are still modules can be measured, not a function or a .pt2 file")
    with refusing("the inputs cannot be used"):
        calls = [as_arguments(call, n) for n, call in enumerate(_calls(inputs))] if inputs else [(args, kwargs)]
    announce(f"Quantizing to {format}, and comparing")
    with refusing("the model cannot be measured", besides=(LampworkError,)):
        cost = measure_cost(module, calls, format, _calls(calibration) if calibration else None, keep_float)
    if not cost.layers:
        raise BadInput("no layer that ran is a linear layer, a convolution or an embedding that can be quantized")

    layers = [
        {
            "name": one.name,
            "format": one.layout.format.name,
            "error": _number(one.in_all),
            "error_of_weights": _number(one.of_weights),
        }
        for one in cost.layers
    ]
    results = {name: _number(error) for name, error in cost.results.items()}
    data = {
        "format": format,
        "calls": len(calls),
        "bytes": cost.bytes,
        "float_bytes": cost.float_bytes,
        "results": results,
        "layers": layers,
    }
    rows: list[Row] = [
        ("Inputs", f"{len(calls)} of {inputs}" if inputs else "the model's example; --inputs gives others"),
        ("Weights", f"{in_bytes(cost.bytes)}, {cost.bytes / cost.float_bytes:.0%} of the floats"),
        *(("Error", f"{float(error):.2%} in {name}") for name, error in cost.results.items()),
    ]
    width = max(len(one.name) for one in cost.layers)
    lines = [
        f"{float(one.in_all):7.2%} {float(one.of_weights):8.2%}  {one.name:{width}}  {one.layout.format.name}"
        for one in cost.layers
    ]
    return Outcome(data, rows, "\n".join(["  Error  Weights  Layer, by itself and the worst first", *lines]))


def _number(error: Error) -> float | None:
    """JSON has no NaN."""
    return float(error) if math.isfinite(error) else None


def _calls(name: str) -> list[Any]:
    function = import_function(name)
    with refusing(f"{name} must return a list of calls"):
        calls = [(one,) if isinstance(one, Tensor) else one for one in function()]
    if not calls:
        raise BadInput(f"{name} returned no calls")
    return calls
