"""ONNX Runtime and OpenVINO. Each runs an export of the model, which is kept in the worker's temporary folder."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn


def _export_once(suffix: str, write: Callable[[Path], object]) -> Path:
    folder = Path(tempfile.gettempdir()) / "export"
    if not folder.exists():
        unfinished = Path(tempfile.mkdtemp())
        write(unfinished / f"model{suffix}")
        unfinished.rename(folder)
    return folder / f"model{suffix}"


def onnx_runtime(model: nn.Module, inputs: tuple[Tensor, ...], in_int8: bool = False) -> Callable[..., Tensor]:
    import onnxruntime

    def write(path: Path) -> None:
        torch.onnx.export(model, inputs, path, dynamo=True)
        if in_int8:
            import onnx
            from onnxruntime.quantization import quantize_dynamic

            exported = onnx.load(path)
            del exported.graph.value_info[:]  # the quantizer transposes weights, and would find these shapes wrong
            quantize_dynamic(exported, path, per_channel=True, op_types_to_quantize=["MatMul", "Gather"])

    onnxruntime.disable_telemetry_events()
    path = _export_once(".onnx", write)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.inter_op_num_threads = torch.get_num_threads(), 1
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return lambda *given: torch.from_numpy(
        session.run(None, dict(zip(names, map(Tensor.numpy, given), strict=True)))[0]
    )


def openvino(
    model: nn.Module, inputs: tuple[Tensor, ...], calibration: Sequence[tuple[Tensor, ...]] = ()
) -> Callable[..., Tensor]:
    import openvino as ov

    def write(path: Path) -> None:
        """From torch's own export, which keeps attention whole, unless OpenVINO cannot read that."""
        shapes = [tuple(x.shape) for x in inputs]
        try:
            converted = ov.convert_model(torch.export.export(model, inputs), input=shapes)
        except Exception:
            torch.onnx.export(model, inputs, path.with_suffix(".onnx"), dynamo=True)
            converted = ov.Core().read_model(path.with_suffix(".onnx"))
        if calibration:
            import nncf

            has_attention = any("Attention" in type(module).__name__ for module in model.modules())
            data = nncf.Dataset([list(map(Tensor.numpy, call)) for call in calibration])
            converted = nncf.quantize(converted, data, model_type=nncf.ModelType.TRANSFORMER if has_attention else None)
        ov.save_model(converted, path, compress_to_fp16=False)

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_HYPER_THREADING": True,  # or it may take fewer threads than it is given
    }
    request = ov.Core().compile_model(_export_once(".xml", write), "CPU", settings).create_infer_request()
    return lambda *given: torch.from_numpy(request.infer(list(map(Tensor.numpy, given)), share_inputs=True)[0])
