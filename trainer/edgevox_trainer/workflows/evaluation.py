"""Evaluates an existing model on a labelled corpus, or compares two."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from edgevox.core.errors import EdgevoxError
from edgevox.inference.model import Model, load_model
from edgevox.schemas.results import OperatingPoint
from edgevox.schemas.settings import DEFAULT_MODEL
from edgevox_trainer.augmentation.acoustics import AcousticLibrary
from edgevox_trainer.corpora.examples import load_examples
from edgevox_trainer.corpora.manifest import Manifest, load_manifest
from edgevox_trainer.corpora.recording import ExcludedRecording, Recording
from edgevox_trainer.corpora.splits import find_training_speakers, require_both_classes
from edgevox_trainer.datasets.speech import group_visits, segment_visits
from edgevox_trainer.evaluation.predictions import EvaluationRun, Prediction
from edgevox_trainer.evaluation.scoring import predict_examples
from edgevox_trainer.parallel import map_chunks
from edgevox_trainer.recipes.settings import format_command
from edgevox_trainer.recipes.speech import predict_visits
from edgevox_trainer.report.writer import create_output_directory, write_report

log = logging.getLogger(__name__)

SECOND_REPORT = "second"  # subdirectory of the first model's report


def evaluate_models(
    names: Sequence[str],
    corpora: Sequence[Path],
    output_directory: Path,
    *,
    vowel_models: Sequence[str] = (),
    operating_point: OperatingPoint = "balanced",
    seed: int = 0,
    skip_heard: bool = False,
    jobs: int = 1,
) -> dict[str, Any]:
    """Writes a report for each model, and returns the contents of the first one's report.json."""
    is_speech = load_model(names[0], None).card.speech is not None
    if vowel_models and not is_speech:
        raise EdgevoxError(f"--vowel-model does not apply to {names[0]}: omit it.")
    models = [load_model(name, "speech" if is_speech else "vowel") for name in names]
    manifest = load_manifest(corpora, speech=is_speech)
    log.info("%s", manifest.format_summary())
    if is_speech:
        paths = {recording.path for session in group_visits(manifest.recordings) for recording in session}
        manifest = _exclude_recordings(
            manifest, lambda recording: recording.path not in paths, "its visit has no speech"
        )
    manifest = select_testable(manifest, models, skip_heard=skip_heard)
    create_output_directory(output_directory)  # fails before the long computation

    predict: Callable[[Model], list[Prediction]]
    if is_speech:
        vowel_models = vowel_models or [DEFAULT_MODEL]
        scorers, sessions = [load_model(name) for name in vowel_models], group_visits(manifest.recordings)
        synthetic = {session[0].speaker: AcousticLibrary() for session in sessions}
        visits = segment_visits(
            sessions, scorers, synthetic, seed=seed, operating_point=operating_point, jobs=jobs
        )
        predict = partial(
            predict_visits, vowel_model=scorers[0], visits=visits, operating_point=operating_point, jobs=jobs
        )
    else:
        predict = partial(
            predict_examples,
            examples=map_chunks(load_examples, manifest.recordings, jobs, "Finding vowels"),
            operating_point=operating_point,
            seed=seed,
            occlusion=True,
            jobs=jobs,
        )
    options = {"model": names, "vowel-model": vowel_models, "corpus": corpora}
    arguments = [f"--{name}={value}" for name, values in options.items() for value in values]
    arguments += [f"--operating-point={operating_point}", f"--seed={seed}"]
    arguments += ["--skip-heard"] if skip_heard else []
    first, *others = (
        EvaluationRun(
            model=model.label,
            predictions=predict(model),
            operating_point=operating_point,
            command=format_command("evaluate", *arguments),
            band_hz=model.card.front_end.band_hz,
            hop_s=model.card.front_end.hop_s,
            excluded=manifest.excluded,
        )
        for model in models
    )
    if others:
        write_report(output_directory / SECOND_REPORT, others[0], baseline=first)
    return write_report(output_directory, first, baseline=next(iter(others), None))


def select_testable(manifest: Manifest, models: Sequence[Model], *, skip_heard: bool) -> Manifest:
    """Returns the normal-pitch recordings of the speakers that none of `models` was trained on."""
    seen: set[str] = set()
    for model in models:
        speakers = find_training_speakers(model.card, manifest.recordings)
        if speakers and not skip_heard:
            raise EdgevoxError(
                f"{model.card.name} was trained on {len(speakers)} of these speakers, such as {speakers[0]}, "
                "so its results would be optimistic: pass other speakers, or exclude these with --skip-heard."
            )
        seen.update(speakers)
    if seen == {recording.speaker for recording in manifest.recordings}:
        raise EdgevoxError("Every speaker of --corpus was used in training: pass other speakers.")
    if seen:
        log.info("Excluded %d speakers that a model was trained on.", len(seen))
    manifest = _exclude_recordings(
        manifest, lambda recording: recording.speaker in seen, "a model was trained on this speaker"
    )
    manifest = _exclude_recordings(
        manifest, lambda recording: recording.pitch != "normal", "only normal pitch is scored"
    )
    require_both_classes(manifest.recordings)
    return manifest


def _exclude_recordings(manifest: Manifest, predicate: Callable[[Recording], bool], reason: str) -> Manifest:
    excluded = (
        ExcludedRecording(recording.path, reason) for recording in filter(predicate, manifest.recordings)
    )
    retained = tuple(recording for recording in manifest.recordings if not predicate(recording))
    return Manifest(retained, (*manifest.excluded, *excluded))
