"""A transformers model from its id or folder, with an input made up to suit it. No code from the hub is run."""

from __future__ import annotations

import importlib.util
import inspect
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lampwork.cli.terminal import BadInput, cause_of, quiet, refusing
from lampwork.frontend.dynamo.records import Call

TOKENS, ANSWER_TOKENS, IMAGE_SIDE, AUDIO_SAMPLES = 32, 8, 224, 16000
VARYING = dict.fromkeys(("input_ids", "attention_mask", "decoder_input_ids", "input_values"), (0, 1))
"""Of any other input, only the batch varies."""

_INSTEAD = "give it as file.py:function, which returns (model, args)"


def builder(name: str) -> Callable[[], Call]:
    is_folder = Path(name).is_dir()
    if not is_folder and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII):
        raise BadInput(f"there is no file or folder {name!r}, and that is not the form of a Hugging Face id")
    if importlib.util.find_spec("transformers") is None:
        raise BadInput(f"{name} would be loaded by transformers, which is not installed: pip install transformers")
    with quiet():
        path = Path(name, "config.json") if is_folder else _download_config(name)
    with refusing(f"{name} has no config.json that can be read"):
        if "_diffusers_version" in json.loads(path.read_bytes()):
            raise BadInput(f"{name} is a diffusers model, whose inputs cannot be guessed; {_INSTEAD}")

    def build() -> Call:
        with quiet(), refusing(f"{name} cannot be loaded"):
            model = _load(name)
        with refusing(f"no input could be made up for {name}; {_INSTEAD}"):
            return Call(model, (), _example(model))

    return build


def _download_config(name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except errors.GatedRepoError:
        fault = f"{name} is gated, so accept its terms on Hugging Face and run `hf auth login`"
    except errors.RepositoryNotFoundError:
        fault = f"there is no folder {name}, and Hugging Face has no model of that name that you may read"
    except errors.RemoteEntryNotFoundError:
        fault = f"Hugging Face has no transformers model named {name}; check the name, or {_INSTEAD}"
    except Exception as error:
        if response := getattr(error.__cause__ or error, "response", None):
            fault = f"Hugging Face refuses to give {name} (HTTP {response.status_code}); check the name"
        elif isinstance(error, errors.LocalEntryNotFoundError):
            fault = f"{name} is not in the local cache, and Hugging Face cannot be reached to download it"
        else:
            fault = f"{name} cannot be downloaded ({cause_of(error)})"
    raise BadInput(fault)


def _load(name: str) -> Any:
    import transformers

    transformers.utils.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    saved_as = getattr(transformers, (config.architectures or [""])[0], None)
    is_model = isinstance(saved_as, type) and issubclass(saved_as, transformers.PreTrainedModel)
    for part in (config, config.get_text_config(decoder=True)):
        part.use_cache = False  # a cache is an object, which a package cannot return
    kind: Any = saved_as if is_model else transformers.AutoModel
    return kind.from_pretrained(name, config=config, dtype=torch.float32, trust_remote_code=False).eval()


def _example(model: Any) -> dict[str, torch.Tensor]:
    config, main = model.config, model.main_input_name
    takes, inputs = inspect.signature(model.forward).parameters, {}
    if main == "input_ids":
        ids = _tokens(config.get_text_config(), TOKENS)
        inputs = {main: ids} | ({"attention_mask": torch.ones_like(ids)} if "attention_mask" in takes else {})
    elif main == "input_values":
        inputs[main] = torch.randn(1, AUDIO_SAMPLES)
    elif main == "input_features":
        inputs[main] = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)
    elif main != "pixel_values":
        raise LookupError(f"its input is {main}")
    if main == "pixel_values" or ("pixel_values" in takes and not model.can_generate()):
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        side = getattr(vision, "image_size", None) or IMAGE_SIDE
        sides = (side, side) if isinstance(side, int) else side
        inputs["pixel_values"] = torch.randn(1, getattr(vision, "num_channels", 3), *sides)
    if "decoder_input_ids" in takes and model.can_generate():
        inputs["decoder_input_ids"] = _tokens(config.get_text_config(decoder=True), ANSWER_TOKENS)
    if config.is_encoder_decoder and "input_ids" in inputs:  # a classifier reads the state at this token
        inputs["input_ids"][:, -1] = config.eos_token_id or 0
    return inputs


def _tokens(config: Any, count: int) -> torch.Tensor:
    """Token ids from the middle of the vocabulary, since the special tokens lie at its ends."""
    positions = getattr(config, "max_position_embeddings", None) or 0
    count = min(count, positions // 2) if positions > 1 else count
    return torch.randint(config.vocab_size // 4, config.vocab_size // 2, (1, count))
