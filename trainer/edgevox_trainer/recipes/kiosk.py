"""The default vowel model's recipe. Each member holds out an inner fold, which calibrates the ensemble."""

import copy
import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import TensorDataset

from edgevox.inference.model import Model
from edgevox.schemas.model_card import ModelMetadata, Normalisation
from edgevox_trainer.configs import CONFIG_DIRECTORY
from edgevox_trainer.corpora.examples import Example
from edgevox_trainer.corpora.pvqd import GRBAS
from edgevox_trainer.corpora.recording import Recording
from edgevox_trainer.corpora.splits import assign_folds, compute_training_digests, find_training_speakers
from edgevox_trainer.datasets.kiosk import (
    KioskDatasetConfig,
    compute_augmented_statistics,
    compute_recording_weights,
    compute_soft_label,
    generate_kiosk_trials,
)
from edgevox_trainer.evaluation.calibration import Trial
from edgevox_trainer.evaluation.scoring import run_trials
from edgevox_trainer.export.graphs import load_weights
from edgevox_trainer.export.model_directory import export_draft_model, export_model
from edgevox_trainer.models.kiosk import FEATURES, MEMBER_COUNT, WINDOWS, KioskNetwork, Member
from edgevox_trainer.models.kiosk_front_end import BANDS, KioskFrontEnd
from edgevox_trainer.parallel import map_chunks, map_in_processes
from edgevox_trainer.recipes.base import Job, Recipe, RecipeConfig, TrainedModel, compute_corpus_digests
from edgevox_trainer.training.loop import OptimizerConfig

MEAN_GRBAS = 0.6  # subtracted from the GRBAS targets, which range from 0 to 3
MIN_DEVIATION = 1e-2  # bounds the standardised value of a statistic that was constant in training


class KioskConfig(RecipeConfig):
    grbas_loss_weight: NonNegativeFloat
    min_rated_speakers: PositiveInt
    optimizer: OptimizerConfig
    dataset: KioskDatasetConfig


class KioskRecipe(Recipe):
    name = "kiosk"
    not_covered = "Children, singing, running speech, and vowels other than /a/."
    config_class = KioskConfig
    config_path = CONFIG_DIRECTORY / "kiosk.toml"
    config: KioskConfig

    def train(self, job: Job[Example]) -> TrainedModel:
        config, trainer = self.config, job.trainer
        torch.manual_seed(trainer.seed)
        front_end, network = KioskFrontEnd(), KioskNetwork()
        if job.init:
            load_weights(job.init, network)
        recordings = [example.recording for example in job.examples]
        statistics = self._load_statistics(job, front_end, network)
        counts, inputs = torch.tensor(list(map(len, statistics))), torch.cat(statistics)
        if not job.init:
            network.window_statistics.mean.copy_(inputs.mean(0))
            network.window_statistics.deviation.copy_(inputs.std(0).clamp(min=MIN_DEVIATION))
        inputs = network.window_statistics.standardize_statistics(inputs)

        def repeat_per_sample(values: Sequence[object] | Tensor) -> Tensor:
            return torch.as_tensor(values).repeat_interleave(counts, 0)

        temperature = config.dataset.label_temperature
        labels = repeat_per_sample([compute_soft_label(recording, temperature) for recording in recordings])
        weights = repeat_per_sample(compute_recording_weights(recordings, config.dataset) / counts)
        weights = weights / weights.mean()
        severities = repeat_per_sample(
            [math.nan if item.severity is None else item.severity for item in recordings]
        )
        grbas = repeat_per_sample([[item.grbas.get(name, math.nan) for name in GRBAS] for item in recordings])
        ratings = torch.cat([Member.encode_severity(severities)[:, None], grbas - MEAN_GRBAS], 1)
        rated_speakers = {recording.speaker for recording in recordings if recording.severity is not None}
        has_severity = len(rated_speakers) >= config.min_rated_speakers
        if job.init and job.init.card.has_severity and not has_severity:
            # The parent's estimates replace the ratings.
            has_severity, severities = True, network.ensemble.eval()(inputs)[:, 1].detach()

        speaker_folds = assign_folds(recordings, MEMBER_COUNT, trainer.seed)
        folds = repeat_per_sample([speaker_folds[recording.speaker] for recording in recordings])
        parent_speakers = job.find_parent_speakers(recordings)
        eligible = [example for example in job.examples if example.recording.speaker not in parent_speakers]
        losses, trials, outputs = [], list[Trial](), torch.zeros(len(inputs), 2)
        for fold, member in enumerate(network.ensemble):
            targets = ratings
            if job.init:  # Self-distillation preserves the outputs for which the new data has no ratings.
                targets = ratings.where(ratings.isfinite(), member.eval()(inputs)[:, 1:].detach())
            training, validation = (
                TensorDataset(
                    *(column[rows].to(trainer.device) for column in (inputs, labels, weights, targets))
                )
                for rows in (folds != fold, folds == fold)
            )
            compute_loss = partial(self.compute_loss, member)
            history = trainer.train(
                f"member-{fold + 1}", member, compute_loss, config.optimizer, training, validation
            )
            losses.append((history.training, history.validation))
            outputs[folds == fold] = member.cpu()(inputs[folds == fold])[:, :2].detach()
            held_out = [example for example in eligible if speaker_folds[example.recording.speaker] == fold]
            trials += self.score_trials(job, front_end, _select_member(network, fold), held_out)

        if has_severity:
            rated = severities.isfinite()
            network.ensemble.fit_severity(outputs[rated], severities[rated], weights[rated])
        epochs = min(len(training_loss) for training_loss, _ in losses)  # differs only with early stopping
        member_losses = [np.array(pair)[:, :epochs] for pair in losses]
        training_loss, validation_loss = np.nanmean(member_losses, 0).tolist()
        # The card describes the first feature, the Mel spectrum's shape.
        mean = network.window_statistics.mean
        mean_db, deviation_db = float(mean[:BANDS].mean()), float(mean[FEATURES : FEATURES + BANDS].mean())
        return TrainedModel(
            front_end,
            network,
            WINDOWS,
            Normalisation(removes_level=True, mean_db=mean_db, deviation_db=deviation_db),
            has_severity=has_severity,
            trials=trials,
            training_loss=training_loss,
            validation_loss=validation_loss,
        )

    def compute_loss(
        self, member: nn.Module, inputs: Tensor, labels: Tensor, weights: Tensor, ratings: Tensor
    ) -> Tensor:
        """`ratings` holds the encoded severity and the GRBAS targets, with NaN where there is no rating."""
        outputs = member(inputs)
        errors = (outputs[:, 1:] - ratings.nan_to_num()).square() * ratings.isfinite()
        regression = errors[:, 0] + self.config.grbas_loss_weight * errors[:, 1:].sum(1)
        classification = binary_cross_entropy_with_logits(outputs[:, 0], labels, reduction="none")
        loss: Tensor = (weights * (classification + regression)).mean()
        return loss

    def score_trials(
        self, job: Job[Example], front_end: KioskFrontEnd, network: KioskNetwork, examples: Sequence[Example]
    ) -> list[Trial]:
        """Exports `network` and scores `examples` as the daemon would."""
        generate = partial(generate_kiosk_trials, min_snr_db=self.config.calibration.min_snr_db)
        with export_draft_model(job.work_directory, front_end, network, WINDOWS) as draft:
            score = partial(
                run_trials, draft, acoustics=job.acoustics, seed=job.settings.seed, generate_vowels=generate
            )
            return map_chunks(score, examples, job.jobs, "Calibrating")

    def _load_statistics(
        self, job: Job[Example], front_end: KioskFrontEnd, network: KioskNetwork
    ) -> list[Tensor]:
        """Returns each example's augmented samples. They take most of the time, so they are checkpointed."""
        checkpoint = job.trainer.open_checkpoint("statistics")
        statistics: list[Tensor] = checkpoint.load().get("statistics", [])
        for rows in map_in_processes(
            lambda example: compute_augmented_statistics(
                example, front_end, network, job.acoustics, self.config.dataset, job.settings.seed
            ),
            job.examples[len(statistics) :],
            job.jobs,
            "Augmenting",
        ):
            statistics.append(torch.from_numpy(rows))
            if checkpoint.is_due or len(statistics) == len(job.examples):
                checkpoint.save(statistics=statistics)
                job.trainer.log(f"augmented {len(statistics)} of {len(job.examples)} recordings")
        return statistics


def export_members(model: Model, recordings: Sequence[Recording], directory: Path) -> list[Model]:
    """Exports each member of a kiosk model separately, to score the model's training speakers out of fold.

    Returns nothing unless the inner folds can be reconstructed: the model must be trained from scratch, and
    `recordings` must include its whole training set with unchanged labels.
    """
    card, training = model.card, model.card.training
    seed = re.search(r" --seed (\d+)", training.command)
    if card.recipe != KioskRecipe.name or seed is None or " --init " in training.command:
        return []
    digests, speakers = set(training.heard), set(find_training_speakers(card, recordings))
    fitted = [recording for recording in recordings if recording.speaker in speakers]
    fitted = [recording for recording in fitted if digests.issuperset(compute_training_digests([recording]))]
    corpus_digests = compute_corpus_digests(fitted)
    if set(compute_training_digests(fitted)) != digests or any(
        training.data_sha256.get(name, digest) != digest for name, digest in corpus_digests.items()
    ):
        return []
    network, folds = KioskNetwork(), assign_folds(fitted, MEMBER_COUNT, int(seed[1]))
    load_weights(model, network)
    members = []
    for fold in range(MEMBER_COUNT):
        seen = compute_training_digests(
            [recording for recording in fitted if folds[recording.speaker] != fold]
        )
        fields = {name: getattr(card, name) for name in ModelMetadata.model_fields}
        metadata = ModelMetadata(**fields | {"training": training.model_copy(update={"heard": seen})})
        member = _select_member(network, fold)
        members.append(
            export_model(directory / f"member-{fold + 1}", KioskFrontEnd(), member, metadata, occlusion=False)
        )
    return members


def _select_member(network: KioskNetwork, index: int) -> KioskNetwork:
    """Returns a copy of `network` whose ensemble has only that member."""
    single = copy.deepcopy(network)
    del single.ensemble[index + 1 :], single.ensemble[:index]
    return single
