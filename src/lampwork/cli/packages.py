"""`lampwork inspect` and `lampwork run`. Neither needs torch."""

from __future__ import annotations

import difflib
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lampwork.cli import array_files
from lampwork.cli.scripts import import_script
from lampwork.cli.terminal import Announce, BadInput, Outcome, Row, in_bytes, refusing
from lampwork.loading import load
from lampwork.packaging.container import Container, functions_of
from lampwork.packaging.loaded import Package
from lampwork.support.cores import usable_cores
from lampwork.support.safetensors import read_places

_VALUES_SHOWN = 6


def inspect(path: Path) -> Outcome:
    with Container.open(path) as package:
        package.verify()
        package.verify_weights(usable_cores())
        manifest, places = package.manifest, read_places(package.map_weights())
        functions = functions_of(manifest)
        needs = [one["torch"] for one in functions.values() if one["torch"]]
        operators = sorted({name for one in needs for name in one.get("operators", ())})
        data = {
            "path": path,
            "bytes": path.stat().st_size,
            **{key: manifest.get(key) for key in ("format", "lampwork", "platform", "targets", "inputs", "outputs")},
            "functions": {name: {key: one[key] for key in ("inputs", "outputs")} for name, one in functions.items()},
            "weights": {name: {"dtype": place.dtype.name, "shape": place.shape} for name, place in places.items()},
            "weight_bytes": sum(place.size for place in places.values()),
            "torch": {"version": needs[0]["version"], "operators": operators} if needs else None,
        }
        return Outcome(data, _described(data))


def _described(data: Mapping[str, Any]) -> list[Row]:
    def port(one: Mapping[str, Any]) -> str:
        shape = ", ".join("?" if size is None else str(size) for size in one["shape"])
        kind = "a number" if one["is_number"] else f"{one['dtype']}[{shape}]"
        return f"{one['name']}: {kind}" + (", written" if one["is_written"] else "")

    needs = "no torch"
    if torch := data["torch"]:
        needs = f"torch (it was made with {torch['version']}) for {', '.join(torch['operators']) or 'its code'}"
    rows: list[Row] = [
        ("Package", f"{data['path']}, {in_bytes(data['bytes'])}, checksums right"),
        ("Made by", f"Lampwork {data['lampwork']}, format {data['format']}"),
        ("Runs on", f"{' '.join(data['platform'])}: {', '.join(data['targets'])}"),
        ("Needs", needs),
        ("Weights", f"{len(data['weights'])} tensors, {in_bytes(data['weight_bytes'])}"),
    ]
    for name, function in data["functions"].items():
        rows += [("Function", name)] * (data["inputs"] is None)
        rows += ((role, port(one)) for role in ("Input", "Output") for one in function[f"{role.lower()}s"])
    return rows


def run(
    announce: Announce,
    path: Path,
    inputs: Sequence[str],
    output: Path | None,
    scripts: Sequence[Path],
    threads: int | None,
    function: str,
) -> Outcome:
    announce("Loading")
    for script in scripts:
        import_script(script)
    if not isinstance(loaded := load(path, threads), Package):
        raise BadInput(f"{path} generates text; use `lampwork chat` or `lampwork serve`")
    if (package := loaded.functions.get(function)) is None:
        raise BadInput(f"{path} has no function {function}; give --function one of {', '.join(loaded.functions)}")
    if output:
        array_files.check_writable(output, len(package.output_names))
    arrays = _in_order(package.input_names, inputs)
    announce("Running")
    start = time.perf_counter()
    with refusing(f"{path} does not take these inputs"):
        results = dict(zip(package.output_names, map(np.asarray, package.call_flat(arrays)), strict=True))
    seconds = time.perf_counter() - start
    if output:
        array_files.write(output, results)

    outputs = [{"name": name, "dtype": array.dtype.name, "shape": array.shape} for name, array in results.items()]
    rows: list[Row] = [(name, _preview(array)) for name, array in results.items()]
    rows += [("Time", f"{1e3 * seconds:.2f} ms"), ("Saved", str(output or "nothing; --output names a file"))]
    return Outcome({"outputs": outputs, "seconds": seconds, "saved": output}, rows)


def _in_order(names: Sequence[str], given: Sequence[str]) -> list[Any]:
    """An array without a name is for the first input that has none."""
    named, unnamed = {}, []
    for text in given:
        prefix, equals, rest = text.partition("=")
        is_named = equals and not Path(text).exists()
        for name, array in array_files.read(Path(rest if is_named else text)):
            if is_named and name is not None:
                raise BadInput(f"{rest} names its own arrays, so give it without {prefix}=")
            if (name := prefix if is_named else name) is None:
                unnamed.append(array)
            elif name in named:
                raise BadInput(f"the input {name} is given twice")
            else:
                named[name] = array
    listed = ", ".join(names) or "none"
    if unknown := next((name for name in named if name not in names), None):
        nearest = difflib.get_close_matches(unknown, names, n=1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"its inputs are {listed}"
        raise BadInput(f"the package has no input {unknown!r}; {hint}")
    if len(named) + len(unnamed) != len(names):
        raise BadInput(f"the package's inputs are {listed}, and arrays were given for {len(named) + len(unnamed)}")
    return [named[name] if name in named else unnamed.pop(0) for name in names]


def _preview(array: Any) -> str:
    first = ", ".join(f"{value:.4g}" for value in array.flat[:_VALUES_SHOWN].tolist())
    return f"{array.dtype.name}{list(array.shape)}: {first}" + (", ..." if array.size > _VALUES_SHOWN else "")
