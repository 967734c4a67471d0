"""The network of Mukesh and Pravin Kumar (2026), doi:10.18280/ts.430240."""

import torch
from torch import nn
from torchaudio.functional import melscale_fbanks

from edgevox.schemas.model_card import FrontEndSpec, WindowSpec
from edgevox_trainer.models.spectrogram import ImageNetwork, LogOdds, Spectrogram, align_row_width

RATE_HZ = 8_000
BANDS = 128
FFT_SAMPLES = 512  # The smallest power of two that leaves none of the 128 Mel filters empty.
WINDOWS = WindowSpec(frames=128, hop_frames=64, shortest_vowel_s=0.33, pooling="mean")


class MelFrontEnd(Spectrogram):
    """A spectrogram of 25 ms frames every 12.5 ms, in 128 Mel bands."""

    def __init__(self) -> None:
        max_mel = torch.log10(torch.tensor(1 + RATE_HZ / 2 / 700))
        centres_hz = 700 * (10 ** torch.linspace(0, max_mel, BANDS + 2)[1:-1] - 1)
        settings = FrontEndSpec(
            rate_hz=RATE_HZ,
            frame_samples=200,
            hop_samples=100,
            frames_per_call=16,
            width=align_row_width(BANDS),
            band_hz=tuple(round(hz, 1) for hz in centres_hz.tolist()),
        )
        bands = melscale_fbanks(FFT_SAMPLES // 2 + 1, 0, RATE_HZ / 2, BANDS, RATE_HZ)
        super().__init__(settings, fft_samples=FFT_SAMPLES, bands=bands)


class MelCnn(ImageNetwork):
    """Three convolution blocks and a dense layer of 256 units, over 128 bands by 128 frames."""

    def __init__(self, *, removes_level: bool = True) -> None:
        layers = nn.Sequential()
        for inputs, outputs in ((1, 32), (32, 64), (64, 128)):
            # Batch normalisation cancels a bias.
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            # The paper pools after the ReLU. The two commute, and this order trains a tenth faster.
            layers.extend([convolution, nn.BatchNorm2d(outputs), nn.MaxPool2d(2), nn.ReLU()])
        cell_count = (BANDS // 8) * (WINDOWS.frames // 8)
        layers.extend([nn.Flatten(), nn.Linear(128 * cell_count, 256), nn.ReLU(), nn.Dropout(0.5)])
        layers.extend([nn.Linear(256, 2), LogOdds()])
        super().__init__(layers, bands=BANDS, removes_level=removes_level)
