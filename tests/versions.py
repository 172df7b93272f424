"""What the tests must know of the version of torch."""

import torch

SINGLE = "single" if torch.__version__ >= "2.13" else "tensor"
"""How the names of the functional collectives on one tensor end."""

MASKED_BATCH_OF_ONE_RECOMPILES = torch.__version__ < "2.13"
"""Its attention asks, in C++, whether the mask's batch is 1."""

METACLASS_GETATTR_GIVES_NONE = torch.__version__ < "2.12"
"""In a trace that Lampwork has not mended."""
