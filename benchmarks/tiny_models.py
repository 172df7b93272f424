"""Tiny models with random weights, of many architectures from transformers, timm and diffusers."""

import importlib
from typing import Any

import torch
from torch import nn

from lampwork.cli.diffusion import diffusion_example
from lampwork.cli.hub import transformers_example

TRANSFORMERS = {
    "AutoModelForCausalLM": """
        llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt2 gpt_neo gpt_neox gptj gpt_bigcode opt bloom
        falcon mpt olmo olmo2 granite cohere stablelm starcoder2 codegen glm smollm3 helium nemotron biogpt xglm
        mixtral qwen2_moe qwen3_moe olmoe granitemoe phimoe deepseek_v3 gpt_oss
        mamba falcon_mamba mamba2 jamba lfm2 qwen3_next
    """,
    "AutoModel": """
        bert roberta distilbert albert electra deberta deberta-v2 mpnet modernbert mobilebert xlm-roberta roformer
        convbert fnet squeezebert nystromformer esm ernie megatron-bert layoutlm
        vit deit beit dinov2 swin swinv2 convnext convnextv2 resnet regnet mobilenet_v2 mobilevit poolformer segformer
        yolos clip siglip
        wav2vec2 hubert wavlm data2vec-audio
    """,
    "AutoModelForSeq2SeqLM": "t5 mt5 bart mbart pegasus marian m2m_100 blenderbot",
    "AutoModelForSpeechSeq2Seq": "whisper",
}
TIMM = [
    "resnet10t",
    "seresnext26d_32x4d",
    "densenet121",
    "mobilenetv3_small_050",
    "mobilenetv4_conv_small_050",
    "tf_efficientnet_lite0",
    "ghostnet_050",
    "regnety_002",
    "repvgg_a0",
    "convnext_atto",
    "edgenext_xx_small",
    "efficientvit_b0",
    "fastvit_t8",
    "levit_128s",
    "test_vit",
    "test_nfnet",
    "test_byobnet",
    "eva02_tiny_patch14_224",
    "mixer_s32_224",
    "pvt_v2_b0",
    "xcit_nano_12_p16_224",
]
_BLOCKS = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4, "sample_size": 16}
_UNET = _BLOCKS | {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "cross_attention_dim": 16}
_UNET |= {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"), "attention_head_dim": 2}
_DIT = {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2}
_CODER = _BLOCKS | {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
DIFFUSERS: dict[str, dict[str, Any]] = {
    "UNet2DModel": _BLOCKS
    | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
    "UNet2DConditionModel": _UNET,
    "AutoencoderKL": _CODER,
    "AutoencoderTiny": {
        "encoder_block_out_channels": (16, 16),
        "decoder_block_out_channels": (16, 16),
        "num_encoder_blocks": (1, 1),
        "num_decoder_blocks": (1, 1),
    },
    "VQModel": _CODER,
    "DiTTransformer2DModel": _DIT | {"sample_size": 8},
    "PixArtTransformer2DModel": _DIT | {"sample_size": 8, "cross_attention_dim": 32, "caption_channels": 16},
    "SD3Transformer2DModel": _DIT | {"sample_size": 8, "joint_attention_dim": 16, "caption_projection_dim": 32},
    "FluxTransformer2DModel": _DIT | {"num_single_layers": 1, "joint_attention_dim": 16, "axes_dims_rope": (4, 4, 8)},
    "SanaTransformer2DModel": _DIT
    | {
        "sample_size": 8,
        "cross_attention_dim": 32,
        "caption_channels": 16,
        "num_cross_attention_heads": 2,
        "cross_attention_head_dim": 16,
    },
    "AuraFlowTransformer2DModel": {
        "sample_size": 8,
        "num_mmdit_layers": 1,
        "num_single_dit_layers": 1,
        "attention_head_dim": 16,
        "num_attention_heads": 2,
        "joint_attention_dim": 16,
        "caption_projection_dim": 32,
    },
    "WanTransformer3DModel": _DIT | {"text_dim": 16, "ffn_dim": 32},
}
NAMES = [
    *(f"transformers/{name}" for names in TRANSFORMERS.values() for name in names.split()),
    *(f"timm/{name}" for name in TIMM),
    *(f"diffusers/{name}" for name in DIFFUSERS),
]

_SMALL = {
    "hidden_size n_embd d_model dim embedding_size word_embed_proj_dim true_hidden_size intra_bottleneck_size": 64,
    "intermediate_size n_inner d_ff ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size": 96,
    "shared_expert_intermediate_size": 96,
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers": 2,
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads": 4,
    "num_experts num_local_experts n_routed_experts": 4,
    "num_key_value_heads num_experts_per_tok": 2,
    "head_dim d_kv kv_lora_rank q_lora_rank v_head_dim sliding_window": 16,
    "rotary_dim qk_rope_head_dim qk_nope_head_dim": 8,
    "vocab_size decoder_vocab_size": 300,
    "image_size": 64,
    "max_source_positions": 50,
    "pad_token_id bos_token_id eos_token_id decoder_start_token_id": 1,
}
_PARTICULAR: dict[str, dict[str, Any]] = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "deepseek_v3": {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4, "head_dim": 8},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 16},
    "nemotron": {"num_key_value_heads": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]}
    | dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16)
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "esm": {"vocab_size": 300, "pad_token_id": 1},
    "mobilevit": {"initializer_range": 0.2},  # with the default its results are subnormal, and eager's are noise
    "yolos": {"image_size": [64, 64]},
    **{name: {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4} for name in ("swin", "swinv2")},
    **{
        name: {"depths": [1] * 4, "hidden_sizes": [16, 32, 64, 64]}
        for name in ("convnext", "convnextv2", "resnet", "regnet")
    },
    **{name: {"conv_dim": [32] * 7} for name in ("wav2vec2", "hubert", "wavlm", "data2vec-audio")},
}


def _settings(config: Any) -> dict[str, Any]:
    given = config.to_dict()
    settings = {name: size for names, size in _SMALL.items() for name in names.split() if type(given.get(name)) is int}
    return settings | {
        name: _settings(getattr(config, name))
        for name in config.sub_configs
        if name.endswith(("text_config", "vision_config"))
    }


def _from_transformers(name: str) -> tuple[nn.Module, dict[str, Any]]:
    import transformers

    kind = transformers.CONFIG_MAPPING[name]
    config = kind(**_settings(kind()) | _PARTICULAR.get(name, {}))
    (loader,) = (loader for loader, names in TRANSFORMERS.items() if name in names.split())
    model = getattr(transformers, loader).from_config(config)
    return model, transformers_example(model)


def _from_timm(name: str) -> tuple[nn.Module, dict[str, Any]]:
    model = importlib.import_module("timm").create_model(name, num_classes=10)
    return model, {
        "x": torch.randn(
            1, *(model.pretrained_cfg["input_size"] if model.pretrained_cfg["fixed_input_size"] else (3, 96, 96))
        )
    }


def _from_diffusers(name: str) -> tuple[nn.Module, dict[str, Any]]:
    model = getattr(importlib.import_module("diffusers"), name)(**DIFFUSERS[name])
    return model, diffusion_example(model)


def build(name: str) -> tuple[nn.Module, dict[str, Any]]:
    """Returns the model in eval mode, and the keywords of a call."""
    torch.manual_seed(0)
    library, _, name = name.partition("/")
    model, inputs = {"transformers": _from_transformers, "timm": _from_timm, "diffusers": _from_diffusers}[library](
        name
    )
    return model.eval(), inputs
