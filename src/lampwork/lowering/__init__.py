"""From ATen calls to the IR. `table.py` says how a rule is written, and there is a file of rules for each family."""

from lampwork.lowering import (  # noqa: F401 (each registers its rules)
    activations,
    attention,
    convolution,
    decompositions,
    elementwise,
    factories,
    gathers,
    linear,
    losses,
    movement,
    norms,
    pooling,
    quantized,
    reductions,
    resampling,
    scatters,
    sorting,
)
