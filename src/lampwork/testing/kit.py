"""`CompileTests`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pytest
import torch
from torch import nn

from lampwork.support.pytorch.pytrees import map_leaves
from lampwork.tools.diagnosis import checks


class CompileTests:
    """A pytest mixin. A subclass gives `model_class`, `get_init_dict` and `get_dummy_inputs`, and gets five tests."""

    model_class: type[nn.Module]
    different_shapes_for_compilation: Sequence[tuple[int, int]] | None = None
    """Each is a height and a width for `get_dummy_inputs`."""
    device: torch.device | str = "cpu"
    recompile_limit: int = 1
    """How many graphs one class of repeated block may have."""
    supports_offload: bool = True
    tolerance: float | None = None
    """The largest difference allowed, over a tensor's largest magnitude. By default it follows the model's dtype."""

    def get_init_dict(self) -> Mapping[str, Any]:
        """The keywords of `model_class`."""
        raise NotImplementedError(f"{type(self).__name__} must define get_init_dict")

    def get_dummy_inputs(self, **sizes: int) -> Mapping[str, Any] | Sequence[Any]:
        """The model's keywords, or its positional arguments. `sizes` is empty, or has `height` and `width`."""
        raise NotImplementedError(f"{type(self).__name__} must define get_dummy_inputs")

    @pytest.mark.compile
    def test_compiles_to_one_graph(self) -> None:
        self._run(checks.one_graph)

    @pytest.mark.compile
    def test_compiles_repeated_blocks(self) -> None:
        self._run(checks.repeated_blocks)

    @pytest.mark.compile
    def test_compiles_under_group_offload(self) -> None:
        if not self.supports_offload:
            pytest.skip("supports_offload is False")
        self._run(checks.group_offload)

    @pytest.mark.compile
    def test_compiles_once_for_different_shapes(self) -> None:
        if not (shapes := self.different_shapes_for_compilation):
            pytest.skip("different_shapes_for_compilation is not set")
        self._run(checks.dynamic_sizes, [self._arguments(height=height, width=width) for height, width in shapes])

    @pytest.mark.compile
    def test_exports_and_loads_as_forward(self) -> None:
        self._run(checks.package)

    def _run(self, check: Callable[..., None], resized_calls: Sequence[checks.Arguments] = ()) -> None:
        def build() -> nn.Module:
            return self.model_class(**self.get_init_dict()).to(self.device).eval()

        calls, device = [self._arguments(), self._arguments()], torch.device(self.device)
        try:
            checks.run(check, checks.Subject(build, calls, resized_calls, device, self.recompile_limit, self.tolerance))
        except checks.NotApplicable as reason:
            pytest.skip(str(reason))

    def _arguments(self, **sizes: int) -> checks.Arguments:
        given = self.get_dummy_inputs(**sizes)
        given = map_leaves(lambda leaf: leaf.to(self.device) if isinstance(leaf, torch.Tensor) else leaf, given)
        return (
            ((), given)
            if isinstance(given, Mapping)
            else (tuple(given) if isinstance(given, Sequence) else (given,), {})
        )
