"""The hand-written C, and which files each kernel needs.

No two files have the same name, since a package keeps them all in one folder.
"""

from __future__ import annotations

from pathlib import Path

from lampwork.support.version import PACKAGE

_KERNELS = PACKAGE / "targets/cpu/kernels"
FOLDERS = (
    *(PACKAGE / "runtime/c", PACKAGE / "targets/cpu/simd", _KERNELS),
    *(_KERNELS / family for family in ("matmul", "convolution", "attention", "quantized", "fourier")),
)


def find(*patterns: str) -> tuple[Path, ...]:
    return tuple(path for pattern in patterns for folder in FOLDERS for path in sorted(folder.glob(pattern)))


RUNTIME = find("program.c", "team.c", "pool.c")
"""Every program links these."""

_TILE = find("tile*.c")
MATMUL = (*_TILE, *find("matmul.c"))
CONVOLUTION = (
    *MATMUL,
    *find("convolution.c", "*channels*.c", "depthwise.c", "direct.c", "patches.c", "pixels.c", "winograd.c"),
)
CHAIN = (*CONVOLUTION, *find("chain.c"))
ATTENTION = (*_TILE, *find("attention.c", "*_queries.c", "rounded.c", "scores.c", "tokens.c"))
ATTENTION_BACKWARD = (*ATTENTION, *find("backward.c"))
MATMUL_BFLOAT16 = (*MATMUL, *find("bfloat16.c"))
CONVOLUTION_BFLOAT16 = (*MATMUL_BFLOAT16, *find("convolution_bfloat16.c"))
ATTENTION_BFLOAT16 = (*MATMUL_BFLOAT16, *find("attention_bfloat16.c"))
QUANTIZER = find("tile_copy.c", "quantize.c", "dequantize.c", "round.c", "outside_programs.c")
QUANTIZED = (*find("byte_*.c", "product.c"), *QUANTIZER)
PAGES = find("tile_copy.c", "page_stores.c", "paged_attention.c")
SORT = find("sort.c")
PLAIN_MATMUL = find("plain_matmul.c")
FOURIER = find("fourier_*.c")
