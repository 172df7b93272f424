"""`quantize`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor, nn

from lampwork.ir.primitives import TUNED
from lampwork.quantization import layers
from lampwork.quantization.calibration import Calibrated, calibrate
from lampwork.quantization.names import kept_float
from lampwork.quantization.statistics import Observed, observe
from lampwork.schedule.weight_formats import Use, choose_formats
from lampwork.support import config
from lampwork.support.calls import Arguments
from lampwork.support.garbage import release_free_memory
from lampwork.support.pytorch import aten

_Holders = dict[int, list[tuple[nn.Module, str]]]
"""For each weight, the layers that hold it and its name in each."""
_Model = TypeVar("_Model", bound=nn.Module)


def quantize(
    model: _Model, format: str, calibration: Iterable[Arguments] | None = None, keep_float: str | Iterable[str] = ()
) -> _Model:
    """Replaces the weights of a model's linear layers, convolutions and embeddings by bytes, in place.

    format: "int8" or "int4".
    calibration: calls of the model, each a tuple of arguments or a dict of keywords. They make it faster or closer.
    keep_float: shell patterns for the names of modules to leave as they are.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize takes a module, not {model!r}")
    if format is None or config.resolve(quantize=format).quantize is None:
        raise ValueError('format must be "int8" or "int4", not None')
    holders, planned = _plan(model, format, calibration, kept_float(model, keep_float))
    planned.sort(key=lambda one: -one.observed.weight.numel())
    with torch.inference_mode(False):
        while planned:  # the smallest first, so that the largest finds memory that has been freed
            _convert(planned.pop(), holders)
            release_free_memory()
    return model


def _convert(planned: Calibrated, holders: _Holders) -> None:
    if planned.layout is None:
        return
    weight = planned.observed.weight
    packed = nn.Parameter(planned.pack().to(weight.device), requires_grad=False)
    scaling = None if planned.scaling is None else planned.scaling.to(weight.device)
    for layer, name in holders.pop(id(weight)):
        layers.convert(layer, name, packed, planned.layout, scaling, planned.observed.is_transposed)


def _plan(
    model: nn.Module, format: str, calibration: Iterable[Arguments] | None, kept: set[str]
) -> tuple[_Holders, list[Calibrated]]:
    """The layers that hold each weight, and what each weight becomes. Nothing has changed yet if this raises."""
    holders, found, refused = defaultdict(list), dict[int, Observed](), set[int]()
    for prefix, layer in model.named_modules():
        for name, weight in layer.named_parameters(prefix, recurse=False, remove_duplicate=False):
            own_name = name.rpartition(".")[2]
            one = None if name in kept else _as_declared(layer, own_name, weight)
            if one is None or one.is_transposed != found.setdefault(id(weight), one).is_transposed:
                refused.add(id(weight))
                continue
            if not aten.has_memory(weight) or weight.is_meta:
                raise ValueError(f"{name} has no values to quantize; load the model first")
            holders[id(weight)].append((layer, own_name))
            found[id(weight)] = one if one.use.kind == "embedding" else found[id(weight)]
    found = {key: one for key, one in found.items() if key not in refused}

    planned: dict[int, Calibrated] = {}
    if calibration is not None:
        seen = [one for one in observe(model, model, calibration) if _agrees(one, found.get(id(one.weight)))]
        planned = {id(one.observed.weight): one for one in calibrate(seen, format)}
    uses = {key: one.use for key, one in found.items() if not one.use.obstacle_without_calibration}
    for key, chosen in choose_formats(uses, format).items():
        planned.setdefault(key, Calibrated(found[key], found[key].use.layout(chosen), None))
    return holders, list(planned.values())


def _agrees(seen: Observed, declared: Observed | None) -> bool:
    return declared is not None and (seen.use, seen.is_transposed) == (declared.use, declared.is_transposed)


def _as_declared(layer: nn.Module, name: str, weight: Tensor) -> Observed | None:
    """How a layer's class says that its weight is read, if that weight can be quantized."""
    if type(weight) is not nn.Parameter or weight.dtype not in TUNED:
        return None
    if weight.dim() == 3 and getattr(layer, "is_transposed", None) is False and hasattr(layer, "num_experts"):
        use = Use("experts", *weight.shape)  # as transformers keeps them
    elif name != "weight":
        return None
    elif isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) and weight.numel():
        outputs, channels, *_ = weight.shape
        use = Use("convolution", layer.groups, outputs // layer.groups, channels, weight[0, 0].numel())
    elif isinstance(layer, nn.Linear | nn.Embedding) and weight.dim() == 2 and getattr(layer, "max_norm", None) is None:
        use = Use("linear" if isinstance(layer, nn.Linear) else "embedding", 1, *weight.shape)
    elif any(kind.__name__ == "Conv1D" for kind in type(layer).__mro__) and weight.dim() == 2:
        # This is transformers' linear layer with a transposed weight, as GPT-2 has.
        use = Use("linear", 1, weight.shape[1], weight.shape[0])
        return None if use.obstacle else Observed(weight, use, is_transposed=True)
    else:
        return None
    return None if not weight.numel() or use.obstacle else Observed(weight, use)
