"""The calls of custom operators in a package from Inductor, as the manifest describes them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from lampwork.support.errors import PackageError
from lampwork.support.pytorch import custom_operators, literals
from lampwork.targets.inductor.aoti_hosting import Parameter, ResultLayout, Site


def encode(site: Site) -> dict[str, Any]:
    def argument(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(argument, value))
        if isinstance(value, Parameter):
            return {value.kind: value.index}
        if not literals.is_literal(value):
            raise PackageError(f"{site.operator.name()} is given a {type(value).__name__}, which a package cannot hold")
        return {"constant": literals.encode(value)}

    return {
        "operator": custom_operators.identity_of(site.operator)[:2],
        "args": argument(site.args),
        "keywords": {name: argument(value) for name, value in site.keywords.items()},
        "autocast": literals.encode(site.autocast),
        "writes": site.writes,
        "results": literals.encode(list(map(tuple, site.results))),
    }


def decode(site: Mapping[str, Any], device: torch.device) -> Site:
    """`device` is where the package runs, which need not be the GPU that it was exported on."""

    def argument(data: Any) -> Any:
        if isinstance(data, list):
            return list(map(argument, data))
        ((kind, content),) = data.items()
        value = _literal(content) if kind == "constant" else Parameter(kind, content)
        return device if isinstance(value, torch.device) and value.type == device.type else value

    name, schema = site["operator"]
    if isinstance(operator := custom_operators.find_again(name, schema, ""), str):
        raise PackageError(operator)
    keywords = {name: argument(data) for name, data in site["keywords"].items()}
    results = [ResultLayout(*fields) for fields in _literal(site["results"])]
    return Site(operator, argument(site["args"]), keywords, _literal(site["autocast"]), site["writes"], results)


def _literal(data: Any) -> Any:
    return literals.decode(literals.from_json(data))
