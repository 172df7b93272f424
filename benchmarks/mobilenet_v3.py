"""MobileNetV3-Large with timm's checkpoint. timm itself needs a torchvision that matches the build of torch."""

from __future__ import annotations

import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

CHECKPOINT = "timm/mobilenetv3_large_100.ra_in1k"
_STRIDED = ("1.0", "2.0", "3.0", "5.0")
_FIRST_STAGE_WITH_HARDSWISH = 3


def _layer(weights: dict[str, Tensor], name: str, norm: str | None = None, stride: int = 1) -> nn.Module:
    """A convolution, and any batch norm after it, with the sizes that the checkpoint gives them."""

    def loaded(module: nn.Module, prefix: str) -> nn.Module:
        module.load_state_dict({key: weights[f"{prefix}.{key}"] for key in module.state_dict()})
        return module

    outputs, channels, window, _ = weights[f"{name}.weight"].shape
    groups = outputs if channels == 1 else 1
    layer = loaded(
        nn.Conv2d(channels * groups, outputs, window, stride, window // 2, groups=groups, bias=not norm), name
    )
    return nn.Sequential(layer, loaded(nn.BatchNorm2d(outputs), norm)) if norm else layer


class _Block(nn.Module):
    def __init__(self, weights: dict[str, Tensor], place: str) -> None:
        super().__init__()
        at, stride = f"blocks.{place}", 2 if place in _STRIDED else 1
        activation = nn.Hardswish if int(place[0]) >= _FIRST_STAGE_WITH_HARDSWISH else nn.ReLU
        names = ("conv_pw", "conv_dw", "conv_pwl") if f"{at}.conv_pwl.weight" in weights else ("conv_dw", "conv_pw")
        *first, self.project = (
            _layer(weights, f"{at}.{name}", f"{at}.bn{number}", stride if name == "conv_dw" else 1)
            for number, name in enumerate(names, start=1)
        )
        self.body, self.gate = nn.Sequential(*(part for layer in first for part in (layer, activation()))), None
        if f"{at}.se.conv_reduce.weight" in weights:
            reduce, expand = (_layer(weights, f"{at}.se.conv_{name}") for name in ("reduce", "expand"))
            self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), reduce, nn.ReLU(), expand, nn.Hardsigmoid())

    def forward(self, x: Tensor) -> Tensor:
        y = self.body(x)
        y = self.project(y if self.gate is None else y * self.gate(y))
        return y + x if y.shape == x.shape else y


class MobileNetV3(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        weights = load_file(hf_hub_download(CHECKPOINT, "model.safetensors"))
        places = sorted({".".join(name.split(".")[1:3]) for name in weights if ".conv_dw." in name})
        self.features = nn.Sequential(
            *(_layer(weights, "conv_stem", "bn1", stride=2), nn.Hardswish()),
            *(_Block(weights, place) for place in places),
            *(_layer(weights, "blocks.6.0.conv", "blocks.6.0.bn1"), nn.Hardswish(), nn.AdaptiveAvgPool2d(1)),
        )
        self.head, self.classifier = _layer(weights, "conv_head"), nn.Linear(*weights["classifier.weight"].shape[::-1])
        self.classifier.load_state_dict({name: weights[f"classifier.{name}"] for name in ("weight", "bias")})
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(F.hardswish(self.head(self.features(images))).flatten(1))
