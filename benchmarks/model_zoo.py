"""Models that nothing was tuned for, with awkward inputs: odd batches and lengths, and padding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks.mobilenet_v3 import MobileNetV3
from benchmarks.speech import Transcriber
from benchmarks.workloads import FirstOutput, Workload, pretrained, tokens


def padded_tokens(batch: int, length: int, pad_id: int, *, left: bool = False) -> tuple[Tensor, Tensor]:
    """Ids and their mask. The first row is full, and each of the others is shorter than the one before."""
    lengths = torch.linspace(length, length // 3, batch).long()
    mask = torch.arange(length) < lengths[:, None]
    if left:
        mask = mask.flip(1)
    return tokens(batch, length)[0].masked_fill(~mask, pad_id), mask.long()


def text_encoder(name: str, batch: int, length: int) -> Workload:
    model = pretrained("AutoModel", name)
    return FirstOutput(model, "input_ids", "attention_mask"), padded_tokens(batch, length, model.config.pad_token_id)


def text_decoder(name: str, batch: int, length: int, left: bool) -> Workload:
    """Padding on the left has rows that see no key, on which the export engines differ from eager."""
    model = pretrained("AutoModelForCausalLM", name)
    inputs = padded_tokens(batch, length, model.config.eos_token_id, left=left)
    return FirstOutput(model, "input_ids", "attention_mask", use_cache=False), inputs


def encoder_decoder(name: str, batch: int, length: int, answer_length: int) -> Workload:
    model = pretrained("AutoModelForSeq2SeqLM", name)
    inputs = (*padded_tokens(batch, length, model.config.pad_token_id), tokens(batch, answer_length)[0])
    return FirstOutput(model, "input_ids", "attention_mask", "decoder_input_ids", use_cache=False), inputs


def vision(model: transformers.PreTrainedModel, batch: int, height: int, width: int) -> Workload:
    return FirstOutput(model, "pixel_values"), (torch.randn(batch, 3, height, width),)


def whisper() -> Workload:
    model = pretrained("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny")
    inputs = torch.randn(1, model.config.num_mel_bins, 2 * model.config.max_source_positions), tokens(1, 7)[0]
    return FirstOutput(model, "input_features", "decoder_input_ids", use_cache=False), inputs


def wav2vec2() -> Workload:
    """This checkpoint was trained without a mask: its batches are padded with silence."""
    audio = torch.randn(3, 12345) * padded_tokens(3, 12345, pad_id=0)[1]
    return FirstOutput(pretrained("AutoModelForCTC", "facebook/wav2vec2-base-960h"), "input_values"), (audio,)


def small_convnext() -> Workload:
    # The default layer scale, 1e-6, would hide the blocks' errors behind the residual.
    config = transformers.ConvNextConfig(
        hidden_sizes=[40, 80, 160, 320], depths=[2, 2, 4, 2], layer_scale_init_value=1.0
    )
    return vision(transformers.ConvNextModel(config), 3, 131, 97)


def with_batch_norms(model: transformers.PreTrainedModel, batch: int, height: int, width: int) -> Workload:
    # Under untrained statistics the activations would vanish on their way through.
    torch.optim.swa_utils.update_bn([torch.randn(8, 3, height, width)], model)
    return vision(model, batch, height, width)


def small_mobilenet() -> Workload:
    config = transformers.MobileNetV2Config(depth_multiplier=0.75)
    return with_batch_norms(transformers.MobileNetV2Model(config), 3, 131, 97)


def small_efficientnet() -> Workload:
    config = transformers.EfficientNetConfig(width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280)
    return with_batch_norms(transformers.EfficientNetModel(config), 1, 224, 192)


def small_swin() -> Workload:
    return vision(transformers.SwinModel(transformers.SwinConfig(depths=[2, 2, 2, 2])), 1, 224, 224)


def of_type(kind: str, head: str = "AutoModel", **sizes: Any) -> transformers.PreTrainedModel:
    """With random weights."""
    return getattr(transformers, head).from_config(transformers.AutoConfig.for_model(kind, **sizes))


def small_text_model(model: transformers.PreTrainedModel, batch: int, length: int, **constants: Any) -> Workload:
    return FirstOutput(model, "input_ids", "attention_mask", **constants), padded_tokens(batch, length, pad_id=0)


def vocoder() -> Workload:
    """Transposed and dilated convolutions. With its default weights, only the biases would show."""
    config = transformers.SpeechT5HifiGanConfig(upsample_initial_channel=256, initializer_range=0.04)
    return transformers.SpeechT5HifiGan(config).eval(), (torch.randn(1, 37, config.model_in_dim),)


def lstm(batch: int) -> Workload:
    model = torch.nn.LSTM(256, 512, num_layers=2, bidirectional=True, batch_first=True)
    return FirstOutput(model, "input"), (torch.randn(batch, 100, 256),)


def mixture_of_experts() -> Workload:
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "num_key_value_heads": 2}
    model = transformers.MixtralModel(transformers.MixtralConfig(num_hidden_layers=4, **sizes))
    return FirstOutput(model, "input_ids", use_cache=False), tokens(1, 32)[:1]


def speech() -> Workload:
    model = Transcriber()
    return model, (0.1 * torch.randn(1, model.samples),)


_SMALL = {
    "hidden_size": 384,
    "num_hidden_layers": 6,
    "num_attention_heads": 6,
    "intermediate_size": 1536,
    "vocab_size": 30000,
}
_RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 64, "share_att_key": True}
_TINY_VIT = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
_RESNET_18 = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
_NARROW_GROUPS = {"depths": [1, 3, 6, 6], "hidden_sizes": [48, 104, 208, 440], "groups_width": 8}

MODELS: dict[str, Callable[[], Workload]] = {
    "distilbert": lambda: text_encoder("distilbert/distilbert-base-uncased", 3, 37),
    "roberta": lambda: text_encoder("FacebookAI/roberta-base", 5, 19),
    "mpnet": lambda: text_encoder("sentence-transformers/all-mpnet-base-v2", 3, 29),
    "gpt2": lambda: text_decoder("openai-community/gpt2", 3, 23, left=True),
    "distilgpt2": lambda: text_decoder("distilbert/distilgpt2", 3, 23, left=False),
    "t5": lambda: encoder_decoder("google-t5/t5-small", 3, 31, 11),
    "bart": lambda: encoder_decoder("facebook/bart-base", 3, 41, 13),
    "vit": lambda: vision(pretrained("AutoModelForImageClassification", "google/vit-base-patch16-224"), 1, 224, 224),
    "dinov2": lambda: vision(pretrained("AutoModel", "facebook/dinov2-small"), 3, 126, 154),
    "whisper": whisper,
    "wav2vec2": wav2vec2,
    "convnext": small_convnext,
    "mobilenet": small_mobilenet,
    "mobilenetv3": lambda: (MobileNetV3(), (torch.randn(1, 3, 224, 224),)),
    "efficientnet": small_efficientnet,
    "segformer": lambda: vision(transformers.SegformerModel(transformers.SegformerConfig()), 1, 288, 224),
    "swin": small_swin,
    "mobilenetv3-16": lambda: (MobileNetV3(), (torch.randn(16, 3, 128, 128),)),
    "minilm-16": lambda: text_encoder("sentence-transformers/all-MiniLM-L6-v2", 16, 48),
    "resnet18-16": lambda: with_batch_norms(of_type("resnet", **_RESNET_18), 16, 96, 96),
    "regnet": lambda: with_batch_norms(of_type("regnet", **_NARROW_GROUPS), 1, 224, 224),
    "mobilevit": lambda: with_batch_norms(of_type("mobilevit"), 1, 256, 256),
    "levit": lambda: with_batch_norms(of_type("levit"), 2, 224, 224),
    "poolformer": lambda: vision(of_type("poolformer", layer_scale_init_value=0.1), 1, 224, 224),
    "deeplab": lambda: with_batch_norms(
        of_type("mobilenet_v2", "AutoModelForSemanticSegmentation", output_stride=8), 1, 257, 257
    ),
    "yolos": lambda: vision(
        of_type("yolos", "AutoModelForObjectDetection", **_TINY_VIT, image_size=[256, 320]), 1, 256, 320
    ),
    "deberta": lambda: small_text_model(of_type("deberta-v2", **_SMALL, **_RELATIVE), 3, 71),
    "albert": lambda: small_text_model(of_type("albert", **_SMALL), 16, 21),
    "electra": lambda: small_text_model(of_type("electra"), 1, 173),
    "qwen": lambda: small_text_model(
        of_type("qwen3", **_SMALL, num_key_value_heads=2, head_dim=32), 5, 13, use_cache=False
    ),
    "vocoder": vocoder,
    "lstm": lambda: lstm(1),
    "lstm-16": lambda: lstm(16),
    "experts": mixture_of_experts,
    "speech": speech,
}


def load(name: str) -> Workload:
    torch.manual_seed(0)
    return MODELS[name]()
