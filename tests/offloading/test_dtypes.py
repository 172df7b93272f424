"""Every dtype of safetensors, against that library's own writer and reader."""

import json
import struct

import pytest
import safetensors
import safetensors.torch
import torch
from torch import nn

import lampwork as lw
from lampwork.support.dtypes import WEIGHT_DTYPES

SMALL_FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
NAMES = sorted({*SMALL_FLOATS, "float4_e2m1fn_x2", *(name for name in WEIGHT_DTYPES if hasattr(torch, name))})


def holding(weight):
    return nn.ParameterDict({"w": nn.Parameter(weight, requires_grad=False)})


def sample(name):
    return torch.randint(2 if name == "bool" else 256, (3, 16), dtype=torch.uint8).view(getattr(torch, name))


def facts(tensor):
    return tensor.dtype, tensor.shape, tensor.view(torch.uint8).tolist()


def write_by_hand(path, **entries):
    """Each is a tag, a shape and a count of bytes."""
    header, end = {}, 0
    for name, (tag, shape, size) in entries.items():
        header[name] = {"dtype": tag, "shape": shape, "data_offsets": [end, end := end + size]}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + bytes(end))


@pytest.mark.parametrize("name", NAMES)
def test_a_file_of_any_dtype_is_read(name, tmp_path):
    safetensors.torch.save_file({"w": (weight := sample(name))}, tmp_path / "model.safetensors")
    assert facts(lw.offload(holding(weight.to("meta")), directory=tmp_path).w) == facts(weight)


@pytest.mark.parametrize("name", NAMES)
def test_a_weight_of_any_dtype_is_written(name, tmp_path):
    model = lw.offload(holding(weight := sample(name)), directory=tmp_path)
    (path,) = tmp_path.glob("*/*.safetensors")
    assert facts(safetensors.torch.load_file(path)["w"]) == facts(model.w) == facts(weight)


@pytest.mark.parametrize("entry", [("F6_E2M3", [4], 3), ("F6_E3M2", [4], 3), ("F4", [2, 3], 3)])
def test_what_torch_cannot_hold_matters_only_if_the_model_needs_it(entry, tmp_path):
    write_by_hand(path := tmp_path / "model.safetensors", w=("F32", [2], 8), other=entry)
    assert len(safetensors.deserialize(path.read_bytes())) == 2
    assert lw.offload(holding(torch.empty(2, device="meta")), directory=tmp_path).w.tolist() == [0, 0]
    write_by_hand(path, w=entry)
    with pytest.raises(lw.OffloadError, match="w is float[46]_.*which torch cannot hold"):
        lw.offload(holding(torch.empty(entry[1], device="meta")), directory=tmp_path)


def test_an_unknown_dtype_is_named(tmp_path):
    write_by_hand(tmp_path / "model.safetensors", w=("F128", [1], 16))
    with pytest.raises(lw.OffloadError, match="w has the dtype 'F128'"):
        lw.offload(holding(torch.empty(1, device="meta")), directory=tmp_path)
