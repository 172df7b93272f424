"""What a backend is, and how it says what it can do."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from lampwork.attn.problem import Problem, Upstream
from lampwork.support.pytorch import aten

NEWEST = 1000
"""Ends a range of compute capabilities that has no upper limit."""


class Feature(str, enum.Enum):
    """An alignment is asked for only where queries and keys may differ in number."""

    CAUSAL = "causal masking"
    TOP_LEFT = "top-left alignment of unequal lengths"
    BOTTOM_RIGHT = "bottom-right alignment of unequal lengths"
    WINDOW = "a sliding window"
    MASK = "a mask"
    SOFTCAP = "a soft cap"
    GROUPED_HEADS = "grouped heads"
    VALUE_DIM = "a value dim unlike the key's"
    PACKED = "packed sequences"
    PAGED = "paged keys"
    KEY_LENGTHS = "key_lengths without pages"
    LSE = "the log-sum-exp"
    NEIGHBORHOOD = "neighbourhoods"
    GRADIENTS = "gradients"
    DETERMINISM = "deterministic gradients"


class Needs(NamedTuple):
    """All that the choice of a backend depends on. None of it varies among the calls that share a graph."""

    device: torch.device
    dtype: torch.dtype
    dim: int
    value_dim: int
    page_size: int
    """0 if the keys are not paged."""
    features: tuple[Feature, ...]


@dataclass(frozen=True)
class Support:
    """What a backend can do. A limit of None means that there is none."""

    features: frozenset[Feature] = frozenset(Feature)
    conflicts: tuple[tuple[Feature, ...], ...] = ()
    """Features that it has, but not all at once."""
    device_type: str | None = None
    capabilities: range | None = None
    """CUDA compute capabilities, as in 90 for sm90."""
    dtypes: tuple[torch.dtype, ...] | None = None
    bfloat16_capability: int | None = None
    """The first compute capability on which it takes bfloat16, if it runs on earlier ones too."""
    smallest_dim: int = 0
    largest_dim: int | None = None
    largest_dim_with: Mapping[Feature, int] = field(default_factory=dict)
    """Features that lower the limit."""
    dim_multiple: int = 1
    page_multiple: int = 1

    def refusal(self, needs: Needs) -> str | None:
        if self.device_type not in (None, needs.device.type):
            return f"it runs on {self.device_type}, not {needs.device.type}"
        if self.capabilities and (found := capability(needs.device)) not in self.capabilities:
            return f"it does not run on sm{found}"
        if self.dtypes and needs.dtype not in self.dtypes:
            return f"it does not take {needs.dtype}"
        first = self.bfloat16_capability
        if first and needs.dtype == torch.bfloat16 and (found := capability(needs.device)) < first:
            return f"it does not take {needs.dtype} on sm{found}"
        if missing := [feature.value for feature in needs.features if feature not in self.features]:
            return f"it does not support {' or '.join(missing)}"
        for one, *others in self.conflicts:
            if {one, *others} <= set(needs.features):
                return f"it does not support {one.value} with {' and '.join(other.value for other in others)}"
        if (dim := min(needs.dim, needs.value_dim)) < self.smallest_dim:
            return f"its smallest dim is {self.smallest_dim}, not {dim}"
        dim = max(needs.dim, needs.value_dim)
        if dim > (self.largest_dim or dim):
            return f"its largest dim is {self.largest_dim}, not {dim}"
        for feature, largest in self.largest_dim_with.items():
            if feature in needs.features and dim > largest:
                return f"its largest dim with {feature.value} is {largest}, not {dim}"
        if needs.dim % self.dim_multiple or needs.value_dim % self.dim_multiple:
            return f"its dims are multiples of {self.dim_multiple}, not {needs.dim} and {needs.value_dim}"
        if needs.page_size % self.page_multiple:
            return f"its page size is a multiple of {self.page_multiple}, not {needs.page_size}"
        return None


def capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@dataclass(frozen=True)
class AttentionBackend:
    """It is given only problems that it supports, whose shapes and indices have been checked."""

    support: Support
    forward: Callable[[Problem], tuple[Tensor, Tensor]]
    """Returns the output and the log-sum-exp, in any layout."""
    backward: Callable[[Upstream, Problem], Sequence[Tensor]]
    """Returns the gradients of query, key, value and, if wanted, the mask, in any layout and floating dtype."""
    obstacle: Callable[[], str | None] = lambda: None
    """Why it cannot run in this process at all."""
    is_plain_torch: bool = False
    """Whether tracers and autograd may look inside `forward`, for a problem that is not ragged."""


def by_recomputing(forward: Callable[[Problem], tuple[Tensor, Tensor]]) -> Callable[[Upstream, Problem], list[Tensor]]:
    """A backward that runs a differentiable forward again."""

    def backward(upstream: Upstream, problem: Problem) -> list[Tensor]:
        with aten.with_autograd():
            names = Problem._fields[: 3 + upstream.to_mask]
            inputs = {name: getattr(problem, name).detach().requires_grad_() for name in names}
            results = zip(forward(problem._replace(**inputs)), (upstream.grad_output, upstream.grad_lse), strict=True)
            outputs, grads = zip(*((result, grad) for result, grad in results if grad is not None), strict=True)
            return list(torch.autograd.grad(outputs, list(inputs.values()), grads, materialize_grads=True))

    return backward
