"""Real text and photographs, which quantization is judged on. What calibrates is never what is measured.

The measured text is the end of Isaac Newton's Opticks (1730), which is in the public domain, from Project Gutenberg's
edition. Python's own documentation calibrates. The photographs are the samples of scikit-image and scikit-learn.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor

TOKENIZERS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "bert": "google-bert/bert-base-uncased",
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
WITH_IMAGES = ("resnet", "mobilenetv3", "dinov2")
_MEASURED_PHOTOGRAPHS = ("chelsea", "coffee", "flower.jpg", "coins")
_CALIBRATING_PHOTOGRAPHS = (
    "astronaut",
    "rocket",
    "china.jpg",
    "camera",
    "immunohistochemistry",
    "grass",
    "retina",
    "brick",
)
_MEAN, _DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def text(calibrating: bool) -> str:
    whole = (
        " ".join(sorted(set(topics.values())))
        if calibrating
        else Path(__file__).with_name("opticks.txt").read_text("utf-8")
    )
    return " ".join(whole.split())


def passages(tokenizer_name: str, length: int, count: int, calibrating: bool) -> Tensor:
    """Token ids, from places that are evenly spread over the text."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    whole, share = text(calibrating), len(text(calibrating)) // count
    pieces = [whole[number * share :][: 8 * length].partition(" ")[2] for number in range(count)]
    return tokenizer(pieces, truncation=True, max_length=length, return_tensors="pt").input_ids


@functools.cache
def _photograph(name: str) -> Tensor:
    import skimage.data
    import sklearn.datasets

    pixels = torch.tensor(sklearn.datasets.load_sample_image(name) if "." in name else getattr(skimage.data, name)())
    return ((pixels.permute(2, 0, 1) if pixels.dim() == 3 else pixels) / 255 - _MEAN) / _DEVIATION


def photographs(height: int, width: int, calibrating: bool) -> Iterator[Tensor]:
    """Each whole, and then crops of each, for ever."""
    generator, share = torch.Generator().manual_seed(0), 1.0
    while True:
        for image in map(_photograph, _CALIBRATING_PHOTOGRAPHS if calibrating else _MEASURED_PHOTOGRAPHS):
            side = int(min(image.shape[1:]) * share)
            top, left = (int(torch.randint(size - side + 1, (), generator=generator)) for size in image.shape[1:])
            crop = image[None, :, top : top + side, left : left + side]
            yield F.interpolate(crop, (height, width), mode="bilinear", antialias=True)[0]
        share = 0.4 + 0.5 * float(torch.rand((), generator=generator))


def calls(workload: str, like: tuple[Tensor, ...], count: int, calibrating: bool) -> list[tuple[Tensor, ...]]:
    """Calls with the shapes of a workload's own. A model that takes neither text nor images gets new noise."""
    first, *rest = like
    if workload in TOKENIZERS:
        firsts = passages(TOKENIZERS[workload], first.shape[1], count, calibrating).split(1)
    elif workload in WITH_IMAGES:
        images = photographs(*first.shape[2:], calibrating)
        firsts = [torch.stack([next(images) for _ in first]) for _ in range(count)]
    else:
        firsts = torch.randn(count, *first.shape, generator=torch.Generator().manual_seed(int(calibrating))).unbind()
    return [(one, *rest) for one in firsts]
