"""`lampwork check` and `lampwork explain`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.text import Text

import lampwork as lw
from lampwork.cli.bench import agreement_data, agreement_row, repeatable
from lampwork.cli.models import Model
from lampwork.cli.terminal import Announce, Outcome, Row, quiet, verdict
from lampwork.frontend.dynamo.records import Call
from lampwork.tools.diagnosis import checks
from lampwork.tools.diagnosis.comparison import compare, observe_with_buffers, tolerance_for

_BATCH_MULTIPLES = (2, 3)


def check(announce: Announce, model: Model, tolerance: float | None) -> Outcome:
    arguments = model.call.args, model.call.kwargs
    larger = map(model.repeated, _BATCH_MULTIPLES)
    resized = [(args, kwargs) for args, kwargs in larger if _runs(Call(model.call.target, args, dict(kwargs)))]
    subject = checks.Subject(
        lambda: model.build().target, [arguments] * 2, resized, recompile_limit=None, tolerance=tolerance
    )
    results: list[dict[str, str]] = []
    rows: list[Row] = []
    for number, one in enumerate(checks.ALL, start=1):
        title = one.__name__.replace("_", " ").capitalize()
        announce(f"Check {number} of {len(checks.ALL)}: {title.lower()}")
        try:
            with quiet():
                checks.run(one, subject)
            status, reason, shown = "passed", "", verdict(True, "passed")
        except checks.NotApplicable as why:
            status, reason, shown = "skipped", str(why), Text(f"skipped: {why}")
        except checks.CheckFailed as why:
            status, reason, shown = "failed", str(why), verdict(False, "FAILED", f": {why}")
        results.append({"name": one.__name__, "status": status, "reason": reason})
        rows.append((title, shown))
    passed = all(result["status"] != "failed" for result in results)
    return Outcome({"passed": passed, "checks": results}, rows, passed=passed)


def _runs(call: Call) -> bool:
    try:
        observe_with_buffers(call)
    except Exception:
        return False
    return True


def explain(
    announce: Announce,
    model: Model,
    compile_arguments: Mapping[str, Any],
    html: Path | None,
    bisect: bool,
    tolerance: float | None,
) -> Outcome:
    announce("Compiling")
    call, tolerance = model.call, tolerance_for(model.call, tolerance)
    fast = lw.compile(call.target, **compile_arguments)
    comparison = compare(observe_with_buffers(call, fast), model.eager, tolerance)
    observe_with_buffers(call, fast)  # some models recompile at every call
    report, rows, finding = lw.explain(fast), [agreement_row(comparison)], None
    if html:
        announce("Timing the kernels")
        report.save_html(html, lw.time_kernels(repeatable(call, fast)))
        rows.append(("Report", str(html)))
    if comparison.difference and bisect:
        announce("Looking for the first operator that differs")
        finding = lw.bisect(call.target, call.args, call.kwargs, tolerance=tolerance, **compile_arguments)
    elif comparison.difference:
        rows.append(("Next", "--bisect finds the first operator that differs"))

    data = {name: value for name, value in dataclasses.asdict(report).items() if name not in ("source", "listings")}
    data |= agreement_data(comparison) | {"html": html, "finding": finding and dataclasses.asdict(finding)}
    text = "\n\n".join(str(part) for part in (report, finding) if part)
    return Outcome(data, rows, text, passed=comparison.difference is None)
