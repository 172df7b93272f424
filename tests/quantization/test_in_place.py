"""`lw.quantize`."""

import copy
import gc
import io
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, load_model, save_model
from torch import nn
from torch.testing import assert_close

import lampwork as lw
from lampwork.quantization import kernels
from tests.packaging.stored import Quantized
from tests.quantization.models import Decoder, Pictures, calls, error

CASES = [(Decoder, "int4", False), (Decoder, "int8", True), (Pictures, "int8", True)]


def size(model):
    return sum(one.nbytes for one in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize(("kind", "format", "calibrates"), CASES)
def test_it_frees_the_floats_and_compiles_to_what_the_option_gives(kind, format, calibrates):
    model, x = kind(), kind.example()
    calibration = calls(model) if calibrates else None
    eager, before, by_option = (
        model(x),
        size(model),
        lw.compile(copy.deepcopy(model), quantize=format, calibration=calibration)(x),
    )
    largest = weakref.ref(max(model.parameters(), key=torch.numel))
    assert lw.quantize(model, format, calibration) is model
    gc.collect()
    assert largest() is None
    assert size(model) < 0.36 * before
    assert error(model(x), eager) < (0.1 if format == "int4" else 0.02)

    fast = lw.compile(model, fullgraph=True, strict=True)
    assert_close(fast(x), by_option)
    assert "lw_quantize(" not in lw.explain(fast).source
    assert lw.explain(fast).source.count("lw_dequantize(") == (kind is Decoder)
    assert {one.format.split()[0] for one in lw.explain(fast).weights} == {"float", "int8", format}


@pytest.mark.parametrize(("kind", "format", "calibrates"), CASES)
def test_it_saves_and_loads_whatever_the_other_model_chose(kind, format, calibrates, tmp_path):
    model, x = kind(), kind.example()
    lw.quantize(model, format, calls(model) if calibrates else None)
    other = lw.quantize(kind(), "int8")
    fast = lw.compile(other)
    fast(x)
    save_model(model, tmp_path / "saved.safetensors")
    load_model(other, tmp_path / "saved.safetensors")
    assert other(x).equal(model(x))
    assert fast(x).equal(lw.compile(model)(x))

    torch.save(model, pickled := io.BytesIO())
    assert torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)(x).equal(model(x))
    assert copy.deepcopy(model)(x).equal(model(x))
    model.load_state_dict(lw.quantize(kind(), "int8").state_dict())


def test_it_loads_floats_and_refuses_what_does_not_fit():
    floats, ids = Decoder(), Decoder.example()
    model = lw.quantize(Decoder(), "int8", calls(floats))
    model.load_state_dict(floats.state_dict())
    assert error(before := model(ids), floats(ids)) < 0.02
    for wrong, message in [
        (torch.ones(384, 127), r"its shape is \[384, 127\]"),
        (model.state_dict()["blocks.0.down.weight"], "weight in int8.* must be|and the model's is"),
        (torch.zeros(999, dtype=torch.uint8), "not a quantized weight in a format"),
        (model.state_dict()["blocks.0.up.weight"][:-1], "bytes, not"),
    ]:
        with pytest.raises(RuntimeError, match=f"cannot load blocks.0.up.weight.*({message})"):
            model.load_state_dict(model.state_dict() | {"blocks.0.up.weight": wrong})
    assert model(ids).equal(before)


def test_a_stored_state_dict_still_loads():
    model, x = lw.quantize(Quantized(phase=1), "int8"), Quantized.example()
    model.load_state_dict(load_file(Path(__file__).with_name("saved_int4.safetensors")))
    assert error(lw.compile(model)(x), Quantized()(x)) < 0.1


def test_it_follows_a_change_of_dtype_and_needs_no_compiler_to_run(monkeypatch):
    model, ids = Decoder(), Decoder.example()
    expected = lw.quantize(model, "int4", calls(model))(ids)
    monkeypatch.setattr(kernels, "_can_build", lambda: False)
    assert_close(model(ids), expected, atol=1e-3, rtol=1e-4)
    assert model.bfloat16().head.weight.dtype == torch.bfloat16
    assert error(lw.compile(model, strict=True)(ids), expected) < 0.02


def test_gradients_pass_through_to_what_is_still_float():
    model, ids = lw.quantize(Decoder(), "int8"), Decoder.example()
    with torch.enable_grad():
        gradients = [
            torch.autograd.grad(one(ids).square().mean(), model.blocks[0].up.bias) for one in (model, lw.compile(model))
        ]
    assert error(*(one[0] for one in gradients)) < 0.02


def test_keep_float_covers_a_tied_weight_and_nothing_changes_on_an_error():
    model = Decoder()
    for arguments in ({"keep_float": "nothing"}, {"calibration": [(torch.tensor([[999]]),)]}, {"format": "int3"}):
        with pytest.raises((ValueError, IndexError)):
            lw.quantize(model, **{"format": "int8"} | arguments)
    assert all(one.is_floating_point() for one in model.parameters())
    lw.quantize(model, "int8", keep_float=["head", "blocks.*.[qk]*"])
    assert {name.split(".")[-2] for name, one in model.named_parameters() if one.dtype == torch.uint8} == {
        "value",
        "out",
        "up",
        "down",
    }
    with pytest.raises(ValueError, match="weight has no values to quantize"):
        lw.quantize(nn.Linear(64, 64, device="meta"), "int8")


def test_a_transformers_model_generates_and_saves(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=200, bos_token_id=0, eos_token_id=0)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(200, (1, 6))
    expected = model(ids).logits
    lw.quantize(model, "int8").save_pretrained(tmp_path)
    fast = lw.compile(model, strict=True)
    assert error(fast(ids).logits, expected) < 0.03
    assert lw.explain(fast).source.count("lw_matmul(") == 0
    assert model.generate(ids, max_new_tokens=2, min_new_tokens=2, pad_token_id=0).shape == (1, 8)

    other = lw.quantize(transformers.GPT2LMHeadModel(config).eval(), "int8")
    load_model(other, tmp_path / "model.safetensors")
    assert other(ids).logits.equal(model(ids).logits)


def test_torchs_own_transformer_layer():
    model, x = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True).eval(), torch.randn(2, 5, 64)
    expected = model(x)
    lw.quantize(model, "int8")
    assert max(error(one(x), expected) for one in (model, lw.compile(model, strict=True))) < 0.02
