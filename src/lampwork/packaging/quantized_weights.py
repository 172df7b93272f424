"""Stores a package's quantized weights as their bytes, with what `load_weights` needs to quantize new floats."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lampwork.frontend.export.flattening import Flattened
from lampwork.ir import nodes
from lampwork.ir.formats import Layout
from lampwork.ir.sizes import estimate
from lampwork.ir.views import layout_of_view
from lampwork.lowering.quantized import DEQUANTIZE
from lampwork.packaging.tracing import weight_name
from lampwork.quantization import kernels
from lampwork.runtime import constants
from lampwork.schedule.rewriter import Rewriter
from lampwork.schedule.weight_formats import Choice
from lampwork.support.pytorch import aten


class QuantizedWeights:
    def __init__(self, flat: Flattened, choices: Mapping[int, Choice | None], scalings: dict[Tensor, str]) -> None:
        self._flat, self._choices = flat, choices
        self._names = dict(enumerate(flat.weights, len(flat.sources)))
        self.packed: dict[str, Tensor] = {}
        """The bytes to store in place of floats."""
        self.scalings = scalings
        """What else to store, with its name."""
        self.described: dict[str, dict[str, Any]] = {}
        """The manifest's entry `quantized`."""
        self._describe_those_that_are_bytes()

    def _describe_those_that_are_bytes(self) -> None:
        """The weights of a model that `lw.quantize` has been through."""
        placeholders = self._flat.graph.graph.find_nodes(op="placeholder")
        names = {placeholders[position]: weight_name(name) for position, name in self._names.items()}
        for node in self._flat.graph.graph.find_nodes(op="call_function", target=DEQUANTIZE):
            packed, scaling, words, shape, is_transposed, dtype = aten.bind(DEQUANTIZE, node.args, node.kwargs)
            if packed in names and (scaling is None or scaling in names):
                floats = torch.empty(shape, dtype=dtype, device="meta")
                filters = kernels.with_five_axes(
                    floats.T if is_transposed else floats, layout := Layout.from_words(words)
                )
                self._describe(names[packed], layout, floats, filters, names.get(scaling))

    def _describe(self, name: str, layout: Layout, floats: Tensor, filters: Tensor, scaling: str | None) -> None:
        self.described[name] = {
            "layout": layout.words,
            "shape": tuple(floats.shape),
            "view": (filters.storage_offset() - floats.storage_offset(), tuple(filters.shape), filters.stride()),
            "scaling": scaling,
        }

    def store_bytes(self, graph: nodes.Graph) -> None:
        """A pass: a weight that is only ever quantized is quantized now, and its bytes become the argument."""
        Rewriter(graph).apply(nodes.Quantize, self._store)

    def _store(self, node: nodes.Quantize, rewriter: Rewriter) -> None:
        view = node.operands[0]
        source = nodes.source_of(view)
        if not (isinstance(argument := source.node, nodes.Input) and argument.position in self._names):
            return
        strided = layout_of_view(view)
        if not strided or len(rewriter.users[source]) > 1 or min(map(estimate, strided[0])) < 0:
            return
        name, choice = self._names[argument.position], self._choices.get(argument.position)
        floats, scaling = (
            self._flat.weights[name].detach().contiguous(),
            choice.scaling if choice and node.calibration else None,
        )
        shape, strides = ([estimate(size) for size in sizes] for sizes in (view.shape, strided[0]))
        filters = floats.as_strided(shape, strides, floats.storage_offset() + estimate(strided[1]))
        packed = constants.calibrated.get((node.calibration, constants.checksum(floats))) if node.calibration else None
        self.packed[name] = kernels.pack(filters, node.layout, scaling) if packed is None else packed
        stored_scaling = None if scaling is None else self.scalings.setdefault(scaling, f"scaling {len(self.scalings)}")
        self._describe(weight_name(name), node.layout, floats, filters, stored_scaling)

        bytes_given = rewriter.add(nodes.Input(argument.position), [], torch.uint8, node.result.shape)
        rewriter.graph.constants.add(bytes_given)
        rewriter.replace(bytes_given)
