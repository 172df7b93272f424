"""Whisper from a waveform to tokens, as one call, so that no engine has Python between its steps."""

import torch
import transformers
from torch import Tensor, nn

from benchmarks.workloads import pretrained

NAME, TOKENS = "openai/whisper-tiny", 12


class Transcriber(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.whisper = pretrained("AutoModelForSpeechSeq2Seq", NAME)
        extractor = transformers.AutoFeatureExtractor.from_pretrained(NAME)
        self.samples, self.hop = extractor.n_samples, extractor.hop_length
        self.window = nn.Buffer(torch.hann_window(extractor.n_fft))
        self.filters = nn.Buffer(torch.from_numpy(extractor.mel_filters).float().T.contiguous())
        settings = self.whisper.generation_config
        start = settings.decoder_start_token_id, settings.lang_to_id["<|en|>"], settings.task_to_id["transcribe"]
        self.prompt = nn.Buffer(torch.tensor([[*start, settings.no_timestamps_token_id]]))
        self.eval()

    def features(self, waveform: Tensor) -> Tensor:
        spectrum = torch.stft(waveform, len(self.window), self.hop, window=self.window, return_complex=True)
        power = torch.view_as_real(spectrum)[:, :, :-1].square().sum(-1)
        levels = (self.filters @ power).clamp(min=1e-10).log10()
        return (torch.maximum(levels, levels.max() - 8) + 4) / 4

    def forward(self, waveform: Tensor) -> Tensor:
        encoded = self.whisper.get_encoder()(self.features(waveform))
        cache = transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
        tokens = [self.prompt]
        for _ in range(TOKENS):
            logits = self.whisper(encoder_outputs=encoded, decoder_input_ids=tokens[-1], past_key_values=cache).logits
            tokens.append(logits[:, -1:].argmax(-1))
        return torch.cat(tokens, 1).float()  # errors are measured in floats
