"""A model from its Hugging Face id or folder, with an input made up to suit it. No code from the hub is run."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lampwork.cli.diffusion import diffusion_example
from lampwork.cli.terminal import BadInput, cause_of, quiet, refusing
from lampwork.frontend.dynamo.records import Call

TOKENS, ANSWER_TOKENS, IMAGE_SIDE, AUDIO_SAMPLES = 32, 8, 224, 16000
VARYING = dict.fromkeys(("input_ids", "attention_mask", "decoder_input_ids", "input_values"), (0, 1))
"""Of any other input, only the batch varies."""

_INSTEAD = "give it as file.py:function, which returns (model, args)"


def require_model(name: str) -> tuple[str, dict[str, Any]]:
    """Says in a sentence why a name is no model. Returns what `_find_config` does."""
    is_folder = Path(name).is_dir()
    if not is_folder and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII):
        raise BadInput(f"there is no file or folder {name!r}, and that is not the form of a Hugging Face id")
    if not is_folder:
        _require("huggingface_hub", name, "transformers")
    return _find_config(name, is_folder)


def builder(name: str) -> Callable[[], Call]:
    (part, config), is_folder = require_model(name), Path(name).is_dir()
    library, load, make_example = "transformers", functools.partial(_load, name), transformers_example
    if "_diffusers_version" in config or part:
        library, load, make_example = (
            "diffusers",
            functools.partial(_load_diffusers, name, part, config),
            diffusion_example,
        )
    elif "pretrained_cfg" in config:
        library, load, make_example = "timm", functools.partial(_load_timm, name, is_folder), _timm_example
    elif importlib.util.find_spec("sentence_transformers") and _has_file(name, is_folder, "modules.json"):
        load, make_example = (
            functools.partial(SentenceEmbedder, name),
            lambda model: transformers_example(model.model[0].auto_model),
        )
    _require(library, name, library)

    def build() -> Call:
        with quiet(), refusing(f"{name} cannot be loaded"):
            model = load().eval()
        with refusing(f"no input could be made up for {name}; {_INSTEAD}"):
            return Call(model, (), make_example(model))

    return build


def _require(module: str, name: str, package: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise BadInput(f"{name} would be loaded by {package}, which is not installed: pip install {package}")


def _find_config(name: str, is_folder: bool) -> tuple[str, dict[str, Any]]:
    """Of a diffusion pipeline it is the denoiser's, which takes nearly all the time. Also returns its subfolder."""

    def read(file: str) -> dict[str, Any]:
        with quiet():
            path = Path(name, file) if is_folder else _download(name, file)
        with refusing(f"{name} has no {file} that can be read"):
            return dict(json.loads(path.read_bytes()))

    if _has_file(name, is_folder, "config.json") or not _has_file(name, is_folder, "model_index.json"):
        return "", read("config.json")
    part = "unet" if "unet" in read("model_index.json") else "transformer"
    return part, read(f"{part}/config.json")


def _has_file(name: str, is_folder: bool, file: str) -> bool:
    try:
        with quiet():
            return (Path(name, file) if is_folder else _download(name, file)).exists()
    except BadInput:
        return False


def _download(name: str, file: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file))
    except errors.GatedRepoError:
        fault = f"{name} is gated, so accept its terms on Hugging Face and run `hf auth login`"
    except errors.RepositoryNotFoundError:
        fault = f"there is no folder {name}, and Hugging Face has no model of that name that you may read"
    except errors.RemoteEntryNotFoundError:
        fault = f"Hugging Face has no {file} for {name}; check the name, or {_INSTEAD}"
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
        part.use_cache = False  # so that eager returns what a package does
    kind: Any = saved_as if is_model else transformers.AutoModel
    return kind.from_pretrained(name, config=config, dtype=torch.float32, trust_remote_code=False)


def _load_diffusers(name: str, part: str, config: dict[str, Any]) -> Any:
    import diffusers

    kind: Any = getattr(diffusers, config["_class_name"])
    return kind.from_pretrained(name, subfolder=part or None, torch_dtype=torch.float32)


def _load_timm(name: str, is_folder: bool) -> Any:
    return importlib.import_module("timm").create_model(
        f"{'local-dir' if is_folder else 'hf-hub'}:{name}", pretrained=True
    )


def _timm_example(model: Any) -> dict[str, torch.Tensor]:
    return {"x": torch.randn(1, *model.pretrained_cfg["input_size"])}


class SentenceEmbedder(torch.nn.Module):
    """A sentence-transformers model from tokens to embeddings, with its pooling and normalising."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model: Any = (
            importlib.import_module("sentence_transformers").SentenceTransformer(name, device="cpu").float()
        )

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
        return self.model({"input_ids": input_ids, "attention_mask": attention_mask})["sentence_embedding"]


def transformers_example(model: Any) -> dict[str, torch.Tensor]:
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
