"""The recipes of the two published spectrogram classifiers."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import ClassVar, Literal

import torch
from joblib import Memory
from pydantic import Field
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import TensorDataset

from edgevox.inference.model import Model
from edgevox.schemas.model_card import WindowSpec
from edgevox_trainer.augmentation import mel_cnn as augmentation
from edgevox_trainer.configs import CONFIG_DIRECTORY, Overrides
from edgevox_trainer.corpora.examples import Example, create_recording_rng
from edgevox_trainer.corpora.recording import Recording
from edgevox_trainer.corpora.splits import select_held_out_speakers
from edgevox_trainer.corpora.svd import SIX_PATHOLOGIES, SVD
from edgevox_trainer.datasets.spectrograms import SpectrogramDataset, SpectrogramItem, compute_spectrograms
from edgevox_trainer.export.graphs import load_weights
from edgevox_trainer.models import cdbn_cnn, mel_cnn
from edgevox_trainer.models.base import FrontEndModule
from edgevox_trainer.models.spectrogram import ImageNetwork
from edgevox_trainer.parallel import map_chunks
from edgevox_trainer.recipes.base import Job, Recipe, RecipeConfig, TrainedModel
from edgevox_trainer.training.crbm import PretrainingConfig, pretrain_convolutions
from edgevox_trainer.training.loop import OptimizerConfig, Trainer

CPU_MICRO_BATCH_SIZE = 16  # The activations of this many images fit in the processor's cache.


class SpectrogramConfig(RecipeConfig):
    removes_level: bool
    validation_fraction: float = Field(gt=0, lt=1)
    augmentations: tuple[Literal["stretch_time", "shift_pitch", "add_noise"], ...]
    optimizer: OptimizerConfig


class SpectrogramRecipe(Recipe):
    """Trains an `ImageNetwork` on one random window of each recording per epoch."""

    not_covered = (
        "Children, singing, running speech, and microphones, rooms and vowels unlike those of its training "
        "corpus. It is a paper's model, kept for comparison: a kiosk should run `kiosk`."
    )
    config_class: ClassVar[type[SpectrogramConfig]] = SpectrogramConfig
    config: SpectrogramConfig
    windows: ClassVar[WindowSpec]

    @abstractmethod
    def build_modules(self, *, removes_level: bool) -> tuple[FrontEndModule, ImageNetwork]: ...

    @classmethod
    def get_inherited_config(cls, parent: Model) -> Overrides:
        return {"removes_level": parent.card.normalisation.removes_level}

    def pretrain_network(self, network: ImageNetwork, windows: Tensor, trainer: Trainer) -> None:
        """Initialises a new network from one unlabelled window of each training item."""

    def select_recordings(self, recordings: Sequence[Recording], seed: int) -> Sequence[Recording]:
        return [recording for recording in recordings if recording.pitch == "normal"]

    def train(self, job: Job[Example]) -> TrainedModel:
        config, trainer = self.config, job.trainer
        recordings = [example.recording for example in job.examples]
        parent_speakers = job.find_parent_speakers(recordings)
        eligible = [recording for recording in recordings if recording.speaker not in parent_speakers]
        held_out = select_held_out_speakers(eligible, config.validation_fraction, trainer.seed)
        training = [example for example in job.examples if example.recording.speaker not in held_out]
        validation = [example for example in job.examples if example.recording.speaker in held_out]

        torch.manual_seed(trainer.seed)
        front_end, network = self.build_modules(removes_level=config.removes_level)
        training_set, validation_set = (
            SpectrogramDataset(self.load_items(job, front_end, *side), self.windows.frames, trainer.device)
            for side in ((training, config.augmentations), (validation, ()))
        )
        fixed_validation_set = TensorDataset(*validation_set[:])  # the same windows in every epoch
        if job.init:
            load_weights(job.init, network)
        else:
            windows, *_ = training_set[:]
            network.to(trainer.device).fit_normalisation(windows)
            self.pretrain_network(network, windows, trainer)
        if trainer.device == "cpu":  # In this layout, a training step is 1.5 times as fast.
            network.to(memory_format=torch.channels_last)
        history = trainer.train(
            "network",
            network,
            partial(self.compute_loss, network),
            config.optimizer,
            training_set,
            fixed_validation_set,
            micro_batch_size=CPU_MICRO_BATCH_SIZE if trainer.device == "cpu" else None,
        )
        return TrainedModel(
            front_end,
            network.to("cpu", memory_format=torch.contiguous_format),  # type: ignore[call-overload]
            self.windows,
            network.normalisation,
            validation=validation,
            training_loss=history.training,
            validation_loss=history.validation,
        )

    def compute_loss(
        self, network: ImageNetwork, windows: Tensor, labels: Tensor, weights: Tensor, masked: Tensor
    ) -> Tensor:
        images, on_cpu = network.to_images(windows), windows.is_cpu
        if self.config.augmentations and network.training:
            images = torch.where(masked[:, None, None, None], augmentation.mask_spectrograms(images), images)
        with torch.autocast("cpu", torch.bfloat16, enabled=on_cpu and torch.cpu._is_avx512_bf16_supported()):
            scores = network.layers(images)
        return binary_cross_entropy_with_logits(scores[:, 0].float(), labels, weights)

    def load_items(
        self, job: Job[Example], front_end: FrontEndModule, examples: Sequence[Example], names: Sequence[str]
    ) -> list[SpectrogramItem]:
        """Returns each example and one copy per named augmentation. Copies are cached for all folds."""
        compute_cached = Memory(job.cache_directory, verbose=0).cache(
            compute_spectrograms, ignore=["front_end"]
        )
        effects = [augmentation.apply_identity, *(getattr(augmentation, name) for name in names)]

        def load_item(example: Example, index: int) -> SpectrogramItem:
            vowels = [vowel.samples for vowel in example.vowels]
            rng = create_recording_rng(example.recording, job.settings.seed, index)
            compute = compute_cached if index else compute_spectrograms
            spectrograms = compute(vowels, front_end, effects[index], rng)
            return SpectrogramItem(spectrograms, example.recording.pathological, masked=index > 0)

        pairs = [(example, index) for example in examples for index in range(len(effects))]
        return map_chunks(lambda chunk: (load_item(*pair) for pair in chunk), pairs, job.jobs, "Augmenting")


class MelCnnRecipe(SpectrogramRecipe):
    name = "mel-cnn"
    config_path = CONFIG_DIRECTORY / "mel-cnn.toml"
    windows = mel_cnn.WINDOWS

    def build_modules(self, *, removes_level: bool) -> tuple[FrontEndModule, ImageNetwork]:
        return mel_cnn.MelFrontEnd(), mel_cnn.MelCnn(removes_level=removes_level)


class CdbnCnnConfig(SpectrogramConfig):
    pretraining: PretrainingConfig


class CdbnCnnRecipe(SpectrogramRecipe):
    name = "cdbn-cnn"
    config_class = CdbnCnnConfig
    config_path = CONFIG_DIRECTORY / "cdbn-cnn.toml"
    config: CdbnCnnConfig
    windows = cdbn_cnn.WINDOWS

    def build_modules(self, *, removes_level: bool) -> tuple[FrontEndModule, ImageNetwork]:
        return cdbn_cnn.StftFrontEnd(), cdbn_cnn.CdbnCnn(removes_level=removes_level)

    def select_recordings(self, recordings: Sequence[Recording], seed: int) -> Sequence[Recording]:
        """Returns SVD's six pathologies, as many random healthy recordings, and all of any other corpus."""
        recordings = super().select_recordings(recordings, seed)
        svd = [recording for recording in recordings if recording.corpus == SVD]
        patients = [
            recording
            for recording in svd
            if recording.pathological and SIX_PATHOLOGIES & {*recording.diagnoses}
        ]
        healthy = [recording for recording in svd if not recording.pathological]
        healthy.sort(key=lambda recording: create_recording_rng(recording, seed).random())
        selected = {*patients, *healthy[: len(patients)]}
        return [recording for recording in recordings if recording.corpus != SVD or recording in selected]

    def pretrain_network(self, network: ImageNetwork, windows: Tensor, trainer: Trainer) -> None:
        config = self.config.pretraining
        if config.epoch_fraction:
            epochs = max(1, round(config.epoch_fraction * self.config.optimizer.epochs))
            pretrain_convolutions(network.layers, network.to_images(windows), epochs, config, trainer)
