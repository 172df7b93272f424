"""Results that torch itself leaves open, and what can be compared instead."""

import torch

from lampwork.support.trees import map_leaves


def _layout_only(result):
    return map_leaves(lambda x: x.zero_() if isinstance(x, torch.Tensor) else x, result)


def _values_only(result):
    return result[0] if isinstance(result, tuple) else result


OPEN = {
    ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"): (
        "The values are whatever the memory held.",
        _layout_only,
    ),
    ("topk", "kthvalue", "median"): ("Which of several equal elements is chosen is not specified.", _values_only),
}


def comparable(name, outcome):
    result, rest = outcome
    with torch.no_grad():
        return next((reduce(result) for names, (_, reduce) in OPEN.items() if name in names), result), rest


_HALF = "Eager rounds to 16 bits between the steps of a sum or formula, where Lampwork keeps float32"
ROUNDING = {
    "float32": "Sums are taken in another order, and elementary functions are other polynomials",
    "float64": "Sums are taken in another order",
    "float16": _HALF,
    "bfloat16": _HALF,
    **dict.fromkeys(("int64", "uint8", "bool"), "The result is float32; see there"),
}
