"""`lampwork export`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch.export import Dim

import lampwork as lw
from lampwork.cli.bench import agreement_data, agreement_row
from lampwork.cli.models import Model
from lampwork.cli.packages import inspect
from lampwork.cli.terminal import Announce, Outcome, quiet, refusing
from lampwork.packaging.container import SUFFIX
from lampwork.store.files import unused_path
from lampwork.support.pytorch.pytrees import map_leaves
from lampwork.tools.diagnosis.comparison import compare, observe, tolerance_for


def export(
    announce: Announce, model: Model, path: Path | None, targets: Sequence[str], static: bool, tolerance: float | None
) -> Outcome:
    call, path = model.call, path or unused_path(model.stem, SUFFIX)
    arguments, shapes = (call.args, call.kwargs), None
    if model.varying and not static:
        args, kwargs = model.repeated(2)  # torch fixes a size whose example is 1
        arguments = args, dict(kwargs)
        shapes = {name: _open(one, model.varying.get(name, (0,))) for name, one in kwargs.items()}
    announce("Exporting")
    with quiet(), refusing("the model cannot be exported", besides=(lw.LampworkError, OSError)):
        lw.export(model.program or call.target, *arguments, path=path, dynamic_shapes=shapes, targets=targets or None)

    described = inspect(path)
    announce("Comparing the package with eager")
    try:
        package = lw.load(path)
    except lw.PackageError as error:  # as when it was built for other CPUs
        return Outcome({**described.data, "agrees": None}, [*described.rows, ("Result", f"not compared: {error}")])
    eager = {name: part for name, part in model.eager.items() if name != "buffers"}
    comparison = compare(observe(call, package), eager, tolerance_for(call, tolerance))
    rows = [*described.rows, agreement_row(comparison)]
    return Outcome({**described.data, **agreement_data(comparison)}, rows, passed=comparison.difference is None)


def _open(argument: Any, dimensions: Sequence[int]) -> Any:
    return map_leaves(lambda _: dict.fromkeys(dimensions, Dim.AUTO), argument)
