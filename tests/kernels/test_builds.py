"""The kernels under clang, and in a team larger than the other tests use."""

import shutil

import pytest
import torch

from lampwork.codegen.targets import runnable_targets
from tests.kernels import checks
from tests.kernels.harness import build, kernels_for


def check_each_form(kernels):
    for rows in (1, 16, 67, 200):
        checks.check_matmul(kernels, torch.randn(rows, 150), torch.randn(301, 150).T)
        checks.check_matmul(kernels, torch.randn(rows, 150).bfloat16(), torch.randn(150, 301).bfloat16())
    for weight, settings in [((64, 48, 3, 3), {}), ((20, 48, 3, 3), {"stride": 2}), ((48, 1, 5, 5), {"groups": 48})]:
        checks.check_convolution(kernels, torch.randn(2, 48, 27, 30), torch.randn(weight), padding=1, **settings)
    for queries in (1, 100):
        checks.check_attention(kernels, torch.randn(1, queries, 2, 40), *torch.randn(2, 1, 2100, 1, 40))


@pytest.mark.skipif(not shutil.which("clang"), reason="clang is not installed")
def test_clang_builds_them_without_warnings():
    target = runnable_targets()[0]
    build("vector_probe.c", target, "clang")
    check_each_form(kernels_for(target, "clang"))


def test_many_threads(kernels, monkeypatch):
    monkeypatch.setattr(checks, "RUNS", [(7, "start"), (16, "end")])
    check_each_form(kernels)
