"""Cuts a waveform into the windows that a speech model takes."""

from __future__ import annotations

from typing import Any

import numpy as np

_FRAMES_IN_A_WINDOW = 300
_SEARCHED_FRAMES = 50


def windows_of(waveform: Any, length: int) -> list[Any]:
    """Each ends at the quietest moment of its last sixth, so that few words are cut."""
    if not (isinstance(waveform, np.ndarray) and waveform.ndim == 1 and waveform.dtype.kind == "f" and len(waveform)):
        raise ValueError(
            "a speech model takes a waveform: a NumPy array of floats, with one dimension and some samples"
        )
    if not np.isfinite(waveform := waveform.astype(np.float32)).all():
        raise ValueError("the waveform has samples that are NaN or infinite")
    windows, frame = [], max(length // _FRAMES_IN_A_WINDOW, 1)
    while len(waveform) > length:
        first = max(length - _SEARCHED_FRAMES * frame, length % frame)
        energies = np.square(waveform[first:length]).reshape(-1, frame).sum(1)
        end = first + int(energies.argmin()) * frame + (frame + 1) // 2
        windows.append(waveform[:end])
        waveform = waveform[end:]
    return [np.pad(window, (0, length - len(window))) for window in (*windows, waveform)]
