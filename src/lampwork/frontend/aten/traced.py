"""What stands for a tensor while a graph is expanded."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from lampwork.ir.aten_calls import Ref


@dataclass(eq=False)
class TracedTensor:
    """One tensor object of the user's program."""

    ref: Ref
    pattern: Tensor
    """A fake tensor with its metadata, which equal tensors of other layers share."""
    is_view: bool = False
    own: Tensor | None = None
    writes: int = 0
    """How many writes to its storage the fake has been told of."""

    @property
    def fake(self) -> Tensor:
        if self.own is None:
            self.own = self.pattern.detach()
        return self.own

    @property
    def has_known_data(self) -> bool:
        """Torch computes on the data of small constants while it traces."""
        return getattr(self.pattern if self.own is None else self.own, "constant", None) is not None
