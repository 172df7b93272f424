"""`generator`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import torch

from lampwork.generation.generator import Generator
from lampwork.generation.scheduler import DEFAULT_QUEUE
from lampwork.packaging.loaded import checked_threads
from lampwork.quantization.recipe import with_recipe
from lampwork.support import config, progress
from lampwork.support.calls import Arguments
from lampwork.support.errors import require_package
from lampwork.support.phases import phase

MOST_SEQUENCES = 256
_CACHE_DTYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16", "int8")}


def generator(
    model: Any,
    tokenizer: Any = None,
    *,
    max_length: int | None = None,
    cache_tokens: int | None = None,
    cache_dtype: str | None = None,
    max_sequences: int = 32,
    max_queue: int = DEFAULT_QUEUE,
    threads: int | None = None,
    calibration: Iterable[Arguments] | None = None,
    keep_float: str | Iterable[str] = (),
    **options: Any,
) -> Generator:
    """Compiles a transformers model, or that of a Hugging Face id or folder, to generate text.

    The generator has its own copy of the weights. A model that it cannot serve is an `UnsupportedError`.

    tokenizer: a tokenizer, a speech model's processor, or an id or folder. By default it is loaded from the model's.
    max_length: the most tokens of a prompt and its reply. By default the model's own limit.
    cache_tokens: the most tokens of all sequences together. By default what fits in 4 GiB.
    cache_dtype: "float32", "float16", "bfloat16" or "int8". By default the model's, or float16 if it is quantized.
    max_sequences, max_queue: how many replies run at once, and how many more may wait.
    threads: as for `load`.
    calibration, keep_float, options: as for `compile`, such as `quantize="int8"`.
    """
    resolved, threads = config.resolve(**options), checked_threads(threads)
    for name, count, least in (
        ("max_length", max_length, 2),
        ("cache_tokens", cache_tokens, 2),
        ("max_queue", max_queue, 0),
    ):
        if count is not None and (type(count) is not int or count < least):
            raise ValueError(f"{name} must be a whole number, at least {least}, not {count!r}")
    if type(max_sequences) is not int or not 0 < max_sequences <= MOST_SEQUENCES:
        raise ValueError(f"max_sequences must be from 1 to {MOST_SEQUENCES}, not {max_sequences!r}")
    if cache_dtype is not None and cache_dtype not in _CACHE_DTYPES:
        raise ValueError(f"cache_dtype must be one of {', '.join(_CACHE_DTYPES)}, not {cache_dtype!r}")
    if resolved.backend not in ("auto", "native"):
        raise ValueError(f"a generator runs on the native backend, not on {resolved.backend!r}")

    with progress.showing(os.fspath(model) if isinstance(model, str | os.PathLike) else type(model).__name__):
        with phase("loading"):
            require_package("transformers", "generate")
            from lampwork.generation.building import assembly, pretrained

            loaded = pretrained.load(model, tokenizer)
        limits = assembly.Limits(max_length, cache_tokens, _CACHE_DTYPES.get(cache_dtype or ""), max_sequences)
        made = assembly.assemble(loaded, limits, with_recipe(resolved, loaded.model, calibration, keep_float), threads)
    made.max_queue = max_queue
    return made
