"""One engine on one workload, in a process of its own: `Worker` is the parent's handle, and `Trial` the child."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import measure, real_inputs, workloads
from benchmarks.engines import ENGINES, REFERENCE

_NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1", "CI": "true"}  # the last is OpenVINO's
_AVX2_ONLY = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
_CHECKED_CALLS, _CALIBRATING_CALLS, _GRADIENT_STRIDE = 4, 32, 101


class WorkerError(Exception):
    """The child died."""


class Worker:
    def __init__(self, workload: str, engine: str, *, threads: int, cpu_target: str, cache: Path, folder: Path) -> None:
        """All that the engine caches goes under `cache`; its log and eager's answer are in `folder`."""
        (cache / "tmp").mkdir(parents=True, exist_ok=True)
        environment = {
            **os.environ,
            "OMP_NUM_THREADS": str(threads),
            "MKL_NUM_THREADS": str(threads),
            **_NO_TELEMETRY,
            **(_AVX2_ONLY if cpu_target == "avx2" else {}),
            "LAMPWORK_ENABLED": "1",
            "LAMPWORK_CPU_TARGET": cpu_target,
            "LAMPWORK_CACHE": "1",
            "LAMPWORK_CACHE_DIR": str(cache / "lampwork"),
            "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
            "TMPDIR": str(cache / "tmp"),  # Inductor keeps precompiled headers here, whatever its cache folder is
        }
        self.log = folder / f"{workload}-{engine}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __spec__.name, workload, engine, str(threads), folder / f"{workload}.pt"],
                cwd=Path(__file__).parents[1],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )

    def ask(self, method: str) -> Any:
        """The result of a method of the child's `Trial`."""
        try:
            self.process.stdin.write(f"{method}\n".encode())
            return json.loads(self.process.stdout.readline())
        except (BrokenPipeError, json.JSONDecodeError):
            raise WorkerError(f"exited with status {self.process.wait()}; see {self.log}") from None

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            self.process.terminate()
        self.process.communicate()  # the child ends with its input


class Trial:
    def __init__(self, workload: str, engine: str, answer: Path) -> None:
        self.model, self.inputs = workloads.load(name := workload.removesuffix(workloads.REAL))
        self.more: list[tuple[torch.Tensor, ...]] = []
        """Further calls, which are checked but not timed."""
        self.trains = workload in workloads.TRAINING
        self.engine, self.answer = ENGINES[engine], answer
        self.settings: dict[str, Any] = {}
        if name != workload:
            self.inputs, *self.more = real_inputs.calls(name, self.inputs, _CHECKED_CALLS, calibrating=False)
        if self.engine.calibrates:
            self.settings["calibration"] = real_inputs.calls(name, self.inputs, _CALIBRATING_CALLS, calibrating=True)

    def first_call(self) -> dict[str, Any]:
        weight_bytes = measure.page_in_weights(self.model)
        dynamo_was_imported = "torch._dynamo" in sys.modules
        before = measure.resident_bytes()

        start = time.perf_counter()
        self.runner = self.engine.prepare(self.model, self.inputs, **self.settings)
        output = self._call()
        seconds = time.perf_counter() - start

        growth = {kind: size - before[kind] for kind, size in measure.resident_bytes().items()}
        if self.engine is ENGINES[REFERENCE]:
            torch.save(self._results(output), self.answer)
        return {
            "seconds": seconds,
            "relative_error": self._error(results := self._results(output)),
            "error_in_norm": measure.error_in_norm(
                *(torch.cat([one.flatten() for one in some]) for some in (results, self._answers()))
            ),
            "dynamo_was_imported": dynamo_was_imported,
            "weight_bytes": weight_bytes,
            "output_bytes": output.nbytes,
            "growth_bytes": growth,
            "call_peak_bytes": measure.peak_bytes(self._call),
            "step_peak_bytes": self._step_peak(before["anonymous"]) if self.trains else None,
            **self.engine.describe(self.runner),
        }

    def _step_peak(self, at_first: int) -> int | None:
        """The most that a step holds beside the weights, with all that the engine keeps between steps."""
        self.model.zero_grad()
        kept = measure.resident_bytes()["anonymous"] - at_first
        rise = measure.peak_bytes(self._call)
        return rise and kept + rise

    def round(self) -> dict[str, float]:
        return {"ms": measure.median_ms(self._call), "relative_error": self._error([self._checked(self._call())])}

    def _call(self) -> torch.Tensor:
        return (
            workloads.training_step(self.runner, self.model, self.inputs) if self.trains else self.runner(*self.inputs)
        )

    def _checked(self, output: torch.Tensor) -> torch.Tensor:
        """For a training step, the loss and a sample of every gradient; or with ReLUs, of the last layer's.

        Deeper down, rounding flips some ReLUs, and in ResNet-50 eager's own gradient is then 2% off float64's.
        """
        if not self.trains:
            return output
        grads = [weight.grad.flatten() for weight in self.model.parameters() if weight.grad is not None]
        has_kinks = any(isinstance(module, torch.nn.ReLU) for module in self.model.modules())
        return torch.cat([output[None], *(grads[-2:] if has_kinks else (grad[::_GRADIENT_STRIDE] for grad in grads))])

    def _results(self, first: torch.Tensor) -> list[torch.Tensor]:
        return [self._checked(first), *(self.runner(*inputs) for inputs in self.more)]

    def _error(self, results: list[torch.Tensor]) -> float:
        return max(map(measure.relative_error, results, self._answers()))

    def _answers(self) -> list[torch.Tensor]:
        return torch.load(self.answer, weights_only=True)


def serve(workload: str, engine: str, threads: str, answer: str) -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints goes to the log
    torch.set_num_threads(int(threads))
    trial = Trial(workload, engine, Path(answer))
    with torch.no_grad():
        for method in sys.stdin:
            print(json.dumps(getattr(trial, method.strip())()), file=replies, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
