"""The network of Wu, Soraghan, Lowit and Di Caterina, Interspeech 2018."""

import torch
from torch import nn

from edgevox.schemas.model_card import FrontEndSpec, WindowSpec
from edgevox_trainer.models.spectrogram import ImageNetwork, LogOdds, Spectrogram, align_row_width

RATE_HZ = 25_000
BANDS = 60  # The lowest FFT bins. They end at 5.8 kHz, so the pipeline's 16 kHz rate loses nothing.
FFT_SAMPLES = 256
WINDOWS = WindowSpec(frames=155, hop_frames=77, shortest_vowel_s=0.33, pooling="mean")

LAYER_COUNT = 10
FILTER_COUNT = 8
KERNEL = (8, 3)  # bands, frames
PADDING = (3, 0)  # the minimum with which LAYER_COUNT layers fit into BANDS
POOL_SIZE = 4
DENSE_UNITS = 64


class StftFrontEnd(Spectrogram):
    """A spectrogram of 10 ms frames every 5 ms."""

    def __init__(self) -> None:
        settings = FrontEndSpec(
            rate_hz=RATE_HZ,
            frame_samples=250,
            hop_samples=125,
            frames_per_call=40,
            width=align_row_width(BANDS),
            band_hz=tuple(round(band * RATE_HZ / FFT_SAMPLES, 1) for band in range(BANDS)),
        )
        super().__init__(settings, fft_samples=FFT_SAMPLES, bands=torch.eye(BANDS))


class CdbnCnn(ImageNetwork):
    """Ten layers of eight 8 x 3 filters with 4 x 4 pooling at stride 1, and a dense layer."""

    def __init__(self, *, removes_level: bool = True) -> None:
        layers = nn.Sequential()
        bands, frames = BANDS, WINDOWS.frames
        for depth in range(LAYER_COUNT):
            convolution = nn.Conv2d(FILTER_COUNT if depth else 1, FILTER_COUNT, KERNEL, padding=PADDING)
            layers.extend([convolution, nn.ReLU(inplace=True), nn.MaxPool2d(POOL_SIZE, stride=1)])
            bands += 2 * PADDING[0] - (KERNEL[0] - 1) - (POOL_SIZE - 1)
            frames += 2 * PADDING[1] - (KERNEL[1] - 1) - (POOL_SIZE - 1)
        layers.extend([nn.Flatten(), nn.Linear(FILTER_COUNT * bands * frames, DENSE_UNITS), nn.ReLU()])
        layers.extend([nn.Linear(DENSE_UNITS, 2), LogOdds()])
        for layer in layers:
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                # The defaults of TensorFlow, which the paper used.
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)
        super().__init__(layers, bands=BANDS, removes_level=removes_level)
