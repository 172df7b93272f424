"""Tells pytest of the kit's mark."""

import pytest


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "compile: a test of lampwork.testing.CompileTests")
