"""The model that a generator is made from, and what can be learnt of it before tracing."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import EncoderDecoderCache, WhisperFeatureExtractor
from transformers.modeling_outputs import BaseModelOutput

from lampwork.generation.description import Source
from lampwork.generation.sampling import CONFIG_KEYS
from lampwork.support.errors import UnsupportedError

_LENGTH_WITHOUT_A_LIMIT = 8192
_LIMITS = ("max_target_positions", "max_position_embeddings", "max_seq_len")
_CACHE_PARAMETERS = ("cache", "past_key_values", "cache_params")
_ROPES_BY_LENGTH = ("dynamic", "longrope")


class Unservable(Exception):
    """One way of serving the model does not work."""


def refusal(model: Any, reason: str) -> UnsupportedError:
    return UnsupportedError(f"{type(model).__name__} cannot be served, because {reason}")


@contextlib.contextmanager
def unchanged(model: nn.Module) -> Iterator[None]:
    """Puts back every attribute of the modules and their configs. A trace may leave fake tensors in them."""
    configs = [vars(one.config) for one in model.modules() if "config" in vars(one)]
    spaces: list[dict[Any, Any]] = [
        *configs,
        *(space for one in model.modules() for space in (vars(one), one._buffers, one._forward_pre_hooks)),
    ]
    saved = [(space, dict(space)) for space in spaces]
    try:
        yield
    finally:
        for space, before in saved:
            space.update(before)
            for name in space.keys() - before.keys():
                del space[name]


def configure(model: nn.Module, setting: str, value: str) -> None:
    """Sets, in every config, the implementation of `attn` or `experts`."""
    for module in model.modules():
        if "config" in vars(module):
            vars(module.config)[f"_{setting}_implementation_internal"] = value


class Subject:
    """Make it, and use it, inside `unchanged`."""

    def __init__(self, model: Any, features: Any, max_length: int | None) -> None:
        self.model, self._features = model.eval(), features
        self._parameters = inspect.signature(model.forward).parameters
        self._prefix = "decoder_" if model.config.is_encoder_decoder else ""
        self.cache_parameter = next((name for name in _CACHE_PARAMETERS if name in self._parameters), None)
        if self.cache_parameter is None:
            raise refusal(model, "its forward takes no cache")
        self.takes_positions = f"{self._prefix}position_ids" in self._parameters
        self.caps_scores = model.config._attn_implementation != "sdpa"
        """Transformers' `sdpa` leaves out a soft cap, and a generator gives the model's own answers."""
        configure(model, "experts", "grouped_mm")  # the default, and the only one with no loop over data in Python
        self.max_length = self._settle_length(max_length)
        self.source = self._describe_source(max_length) if model.config.is_encoder_decoder else None

    def _settle_length(self, asked: int | None) -> int:
        config = self.model.config.get_text_config(decoder=True)
        limits = [limit for name in _LIMITS if type(limit := getattr(config, name, None)) is int and limit > 0][:1]
        for module in self.model.modules():
            # Past its original length such a rotation changes for all tokens, which would spoil the kept keys.
            kinds = getattr(module, "rope_type", None)
            for layer, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
                if kind in _ROPES_BY_LENGTH and hasattr(module, "original_max_seq_len"):
                    rope = module.config.rope_parameters[layer] if layer else module.config.rope_parameters
                    is_long = kind == "longrope"
                    limits.append(rope["original_max_position_embeddings"] if is_long else module.original_max_seq_len)
                    prefix = f"{layer}_" if layer else ""
                    module.register_buffer(f"{prefix}inv_freq", getattr(module, f"{prefix}original_inv_freq"), False)
                    module.rope_type = module.rope_type | {layer: "default"} if layer else "default"
        if asked is not None and limits and asked > min(limits):
            raise ValueError(f"max_length is {asked}, but this model can be served up to {min(limits)} tokens")
        return asked or min(limits, default=_LENGTH_WITHOUT_A_LIMIT)

    def _describe_source(self, asked: int | None) -> Source:
        config, kind = self.model.config, self.model.main_input_name
        if kind == "input_ids":
            encoder = getattr(config, "encoder", config)
            limit = getattr(encoder, "max_position_embeddings", None) or asked or self.max_length
            return Source("tokens", min(limit, asked or limit))
        if self._features is None and hasattr(config, "num_mel_bins"):
            self._features = WhisperFeatureExtractor(feature_size=config.num_mel_bins)
        if kind != "input_features" or not isinstance(self._features, WhisperFeatureExtractor):
            raise refusal(self.model, f"its encoder takes {kind}, and not tokens or Whisper's spectrogram")
        keys = config.max_source_positions
        return Source("waveform", 2 * keys * self._features.hop_length, keys, self._features.sampling_rate)

    # ---- calls

    def encode(self, source: Tensor) -> Tensor:
        """From tokens or samples to `[1, keys, width]`."""
        given = self._spectrogram(source) if source.is_floating_point() else source
        return self.model.get_encoder()(given[None])[0]  # type: ignore[no-any-return]

    def _spectrogram(self, waveform: Tensor) -> Tensor:
        size, hop = self._features.n_fft, self._features.hop_length
        spectrum = torch.stft(waveform, size, hop, window=torch.hann_window(size), return_complex=True)
        power = torch.view_as_real(spectrum)[:, :-1].square().sum(-1)
        levels = F.linear(power.T, torch.from_numpy(self._features.mel_filters.T.astype("float32"))).T
        levels = levels.clamp(min=1e-10).log10()
        return ((torch.maximum(levels, levels.max() - 8) + 4) / 4).to(self.model.dtype)

    def call(self, tokens: Tensor, encoded: Tensor | None, cache: Any = None, positions: Tensor | None = None) -> Any:
        """Without a cache, the model makes its own."""
        given: dict[Any, Any] = {f"{self._prefix}input_ids": tokens, "use_cache": True, "return_dict": True}
        given |= {} if cache is None else {self.cache_parameter: cache}
        given |= {} if positions is None else {f"{self._prefix}position_ids": positions}
        given |= {} if encoded is None else {"encoder_outputs": BaseModelOutput(last_hidden_state=encoded)}
        return self.model(**given)

    def cache_in(self, output: Any) -> tuple[Any, Any]:
        """The decoder's own cache, and that of its source or None."""
        cache: Any = next((output[name] for name in _CACHE_PARAMETERS if name in output), None)
        is_pair = isinstance(cache, EncoderDecoderCache)
        return (cache.self_attention_cache, cache.cross_attention_cache) if is_pair else (cache, None)

    # ---- its generation config

    def generation_config(self, vocabulary: int) -> dict[str, Any]:
        given = self.model.generation_config
        found = {name: value for name in CONFIG_KEYS if (value := getattr(given, name, None)) is not None}
        for name in ("eos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"):
            tokens = [found.pop(name)] if isinstance(found.get(name), int) else found.pop(name, ())
            found |= {name: known} if (known := [token for token in tokens if 0 <= token < vocabulary]) else {}
        if "bad_words_ids" in found:  # transformers lets a reply end, whatever these say
            ends = [[token] for token in found.get("eos_token_id", ())]
            found["bad_words_ids"] = [list(word) for word in found["bad_words_ids"] if list(word) not in ends]
        return found

    def languages(self) -> dict[str, int]:
        names = getattr(self.model.generation_config, "lang_to_id", None) or {}
        return {name.strip("<|>"): token for name, token in names.items()}

    def start(self) -> list[list[int]]:
        if self.source is None:
            return []
        given = self.model.generation_config
        first = given.bos_token_id if given.decoder_start_token_id is None else given.decoder_start_token_id
        if first is None:
            raise refusal(self.model, "its generation config has no decoder_start_token_id")
        languages, task = self.languages(), (getattr(given, "task_to_id", None) or {}).get("transcribe")
        no_timestamps = getattr(given, "no_timestamps_token_id", None)
        choices: list[list[Any]] = [[first], list(languages.values()), [task], [no_timestamps]]
        return [one for one in choices if one and None not in one]
