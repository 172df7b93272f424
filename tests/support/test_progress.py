import io
import sys
import threading

import pytest
import torch

import lampwork as lw
from lampwork.support import progress


class Terminal(io.StringIO):
    def __init__(self, is_one):
        super().__init__()
        self.is_one, self.shows_the_backend = is_one, threading.Event()

    def isatty(self):
        return self.is_one

    def write(self, text):
        if "the backend" in text:
            self.shows_the_backend.set()
        return super().write(text)


def shown(monkeypatch, *, is_terminal, quiet_seconds, waits):
    def backend(graph, inputs):
        assert not waits or terminal.shows_the_backend.wait(60)
        return graph

    def double(x):
        return x * 2

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal(is_terminal))
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet_seconds)
    lw.compile(double, backend=backend)(torch.ones(2))
    return terminal.getvalue()


def test_a_long_compile_names_its_phase_and_then_erases_the_line(monkeypatch):
    text = shown(monkeypatch, is_terminal=True, quiet_seconds=0, waits=True)
    assert "Compiling double: the backend, " in text
    assert text.endswith("\r\x1b[K")
    assert "\n" not in text


@pytest.mark.parametrize(("is_terminal", "quiet_seconds"), [(False, 0), (True, 3600)])
def test_a_log_or_a_short_compile_shows_nothing(monkeypatch, is_terminal, quiet_seconds):
    assert shown(monkeypatch, is_terminal=is_terminal, quiet_seconds=quiet_seconds, waits=False) == ""
