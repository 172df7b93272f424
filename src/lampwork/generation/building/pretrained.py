"""Loads a model and its tokenizer with transformers. No code from the hub is run."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from lampwork.generation.building.subject import refusal
from lampwork.support.errors import UnsupportedError

_LOADERS = "AutoModelForSpeechSeq2Seq", "AutoModelForSeq2SeqLM", "AutoModelForCausalLM"


class Loaded(NamedTuple):
    name: str
    model: Any
    tokenizer: Any
    features: Any
    """A speech model's feature extractor, or None."""


def load(model: Any, tokenizer: Any) -> Loaded:
    if isinstance(model, str | os.PathLike):
        model = _load_model(os.fspath(model))
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"generator takes a transformers model, or its id or folder, not a {type(model).__name__}")
    if not model.can_generate():
        raise refusal(model, "it has no head for generating; load it with a class such as AutoModelForCausalLM")
    if model.device.type != "cpu":
        raise refusal(model, f"it is on {model.device}, and a generator runs on the CPU")
    origin, features = model.name_or_path, getattr(tokenizer, "feature_extractor", None)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=False)
    elif tokenizer is None and origin:
        with contextlib.suppress(OSError, ValueError):  # token ids need none
            tokenizer = _own_tokenizer(origin)
    if features is None and origin and model.main_input_name == "input_features":
        with contextlib.suppress(OSError, ValueError):  # Whisper's defaults then serve
            features = transformers.AutoFeatureExtractor.from_pretrained(origin, trust_remote_code=False)
    name = Path(origin).resolve().name if origin and Path(origin).is_dir() else origin or type(model).__name__
    return Loaded(name, model, getattr(tokenizer, "tokenizer", tokenizer), features)


def _own_tokenizer(origin: str) -> Any:
    """For a folder with no tokenizer, transformers makes up one with nothing but special tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(origin, trust_remote_code=False)
    is_empty = len(tokenizer) <= len(tokenizer.all_special_ids) + 1
    return None if is_empty or not hasattr(tokenizer, "backend_tokenizer") else tokenizer


def _load_model(name: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if (loader := _loader_for(config)) is None:
        raise UnsupportedError(
            f"{name} cannot be served, because transformers generates no text from a {config.model_type}"
        )
    # Only the eager attention of transformers has soft caps.
    return loader.from_pretrained(name, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False)


def embeds(name: str) -> bool:
    """Whether a model is for embeddings: it cannot generate, or it was saved by sentence-transformers."""
    pooling = transformers.utils.cached_file(
        name, "modules.json", _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return (
        pooling is not None
        or _loader_for(transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)) is None
    )


def _loader_for(config: Any) -> Any:
    """An encoder such as BERT has a class for generating too, but its weights were not trained for that."""
    saved_as = getattr(transformers, (config.architectures or [""])[0], None)
    if saved_as is not None and not saved_as.can_generate():
        return None
    names = _LOADERS[:2] if config.is_encoder_decoder else _LOADERS[2:]
    return next((one for name in names if type(config) in (one := getattr(transformers, name))._model_mapping), None)
