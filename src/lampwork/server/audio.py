"""From an uploaded file to a waveform."""

from __future__ import annotations

from typing import IO, Any

import numpy as np
import soundfile
import soxr

LONGEST_SECONDS, MOST_SAMPLES = 3600, 1 << 28


def read_waveform(file: IO[bytes], sampling_rate: int) -> Any:
    try:
        with soundfile.SoundFile(file) as sound:
            # A small file can stand for a great deal of silence.
            if sound.frames > LONGEST_SECONDS * sound.samplerate or sound.frames * sound.channels > MOST_SAMPLES:
                raise ValueError(f"the audio may last {LONGEST_SECONDS} s, and have {MOST_SAMPLES} samples in all")
            samples, rate = sound.read(dtype="float32", always_2d=True), sound.samplerate
    except soundfile.LibsndfileError as error:
        raise ValueError(f"the file cannot be read as WAV, FLAC, Ogg or MP3: {error.error_string}") from None
    if not len(samples):
        raise ValueError("the file has no sound in it")
    return soxr.resample(np.ascontiguousarray(samples.mean(1)), rate, sampling_rate)
