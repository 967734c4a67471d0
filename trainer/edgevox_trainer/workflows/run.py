"""What `cv` and `fit` share: input validation, the workspace for checkpoints, and building one model."""

import hashlib
import inspect
import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

import edgevox
import edgevox_trainer
from edgevox.core.errors import EdgevoxError
from edgevox.core.filesystem import write_atomic
from edgevox.inference.model import Model, load_model
from edgevox.schemas.model_card import ModelMetadata, TrainingInfo
from edgevox.schemas.settings import DEFAULT_MODEL
from edgevox_trainer.augmentation.acoustics import AcousticLibrary, load_acoustic_library
from edgevox_trainer.corpora.manifest import load_manifest
from edgevox_trainer.corpora.recording import Recording
from edgevox_trainer.corpora.splits import (
    assign_folds,
    compute_training_digests,
    find_training_speakers,
    require_trainable,
)
from edgevox_trainer.corpora.volunteers import LIBRISPEECH_PREFIX
from edgevox_trainer.evaluation.calibration import fit_decision
from edgevox_trainer.evaluation.scoring import run_trials
from edgevox_trainer.export.model_directory import export_draft_model, export_model
from edgevox_trainer.parallel import map_chunks
from edgevox_trainer.recipes.base import Job, Recipe, RunPlan, TrainedModel, compute_corpus_digests
from edgevox_trainer.recipes.settings import Settings

log = logging.getLogger(__name__)

METRICS_FILE = "metrics.jsonl"  # in a model directory; not part of the model


@dataclass(frozen=True)
class TrainingRun:
    """A run's loaded examples, and its locked workspace."""

    recipe: Recipe
    plan: RunPlan
    examples: Sequence[Any]
    directory: Path

    def create_job(self, fold: int | None, jobs: int) -> Job[Any]:
        """Returns the job that excludes the speakers and noise of `fold` (from 0), or with None uses all."""
        plan, examples, acoustics = self.plan, self.examples, self.plan.acoustics
        if fold is not None and plan.fold_count:
            examples = [
                example for example in examples if plan.test_folds.get(example.recording.speaker) != fold
            ]
            acoustics, _ = acoustics.split(fold, plan.fold_count)
        return Job(
            label=self.recipe.name if fold is None else f"fold {fold + 1} of {plan.fold_count}",
            examples=self.recipe.select_training_examples(examples),
            acoustics=acoustics,
            settings=plan.settings,
            init=plan.init,
            work_directory=self.directory / ("fit" if fold is None else f"fold-{fold + 1}"),
            cache_directory=self.directory / "features",
            jobs=jobs,
            vowel_model=next(iter(plan.vowel_models), None),
        )

    def select_test_data(self, fold: int) -> tuple[list[Any], AcousticLibrary]:
        """Returns the examples and the noise that the job of `fold` excludes."""
        examples = [
            example
            for example in self.examples
            if self.plan.test_folds.get(example.recording.speaker) == fold
        ]
        return examples, self.plan.acoustics.split(fold, self.plan.fold_count or 1)[1]


def check_device(device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise EdgevoxError(
            "PyTorch finds no CUDA device: check the NVIDIA driver and that torch is a CUDA build, "
            "or pass --device cpu."
        )


def plan_run(recipe: Recipe, settings: Settings, fold_count: int | None = None, jobs: int = 1) -> RunPlan:
    """Validates the settings and the corpus, and assigns speakers to `fold_count` test folds."""
    check_device(settings.device)
    is_speech = recipe.task == "speech"
    if settings.vowel_models and not is_speech:
        raise EdgevoxError(f"--vowel-model does not apply to {recipe.name}: omit it.")
    vowel_models = [load_model(name) for name in settings.vowel_models or [DEFAULT_MODEL] if is_speech]
    init = None if settings.init is None else load_model(settings.init, None)
    if init and init.card.recipe != recipe.name:
        raise EdgevoxError(f"--init names a {init.card.recipe} model, not {recipe.name}: omit --model.")
    manifest = load_manifest([path.expanduser().absolute() for path in settings.corpus], speech=is_speech)
    log.info("%s", manifest.format_summary())
    recordings = recipe.select_recordings(manifest.recordings, settings.seed)
    log.info("%s uses %d of the %d recordings.", recipe.name, len(recordings), len(manifest.recordings))

    testable = [recording for recording in recordings if recording.has_speech or not is_speech]
    require_trainable(testable, fold_count)
    if init:  # Its training speakers can neither test nor calibrate a model derived from it.
        parent_speakers = set(find_training_speakers(init.card, recordings))
        testable = [recording for recording in testable if recording.speaker not in parent_speakers]
        try:
            require_trainable(testable, fold_count)
        except EdgevoxError as error:
            raise EdgevoxError(
                f"{init.card.name} was trained on {len(parent_speakers)} of these speakers, which leaves too "
                "few to calibrate and test on: add new speakers of each class."
            ) from error

    def resolve_directory(model: Model) -> Model:  # A worker may have another working directory.
        return replace(model, directory=model.directory.resolve())

    acoustics = load_acoustic_library(settings.noise, settings.speech, settings.rooms)
    return RunPlan(
        settings=settings,
        manifest=manifest,
        recordings=recordings,
        acoustics=acoustics,
        data_digests=compute_data_digests(manifest.recordings, acoustics),
        init=init and resolve_directory(init),
        vowel_models=list(map(resolve_directory, vowel_models)),
        fold_count=fold_count,
        test_folds=assign_test_folds(testable, acoustics, fold_count, settings.seed) if fold_count else {},
        jobs=jobs,
    )


def assign_test_folds(
    recordings: Sequence[Recording], acoustics: AcousticLibrary, fold_count: int, seed: int
) -> dict[str, int]:
    """Returns each speaker's fold. A speaker who is also in the babble is held out together with it."""
    babble_folds = {
        f"{LIBRISPEECH_PREFIX}{clip.source}": fold
        for fold in range(fold_count)
        for clip in acoustics.split(fold, fold_count)[1].speech
    }
    folds = assign_folds(recordings, fold_count, seed)
    return {speaker: babble_folds.get(speaker, fold) for speaker, fold in folds.items()}


@contextmanager
def open_run(recipe: Recipe, plan: RunPlan, root: Path, *, keep: bool) -> Iterator[TrainingRun]:
    """Locks the workspace of this configuration, data and code under `root`, and loads the examples."""
    key = (
        plan.settings.model,
        plan.settings.seed,
        plan.fold_count,
        recipe.config.model_dump_json(),
        plan.data_digests,
        [recording.path for recording in plan.recordings],  # Checkpoints list recordings by position.
        [model.digest for model in (plan.init, *plan.vowel_models) if model],
        [path.read_bytes() for path in _list_recipe_sources(recipe)],
    )
    with open_workspace(root, key, keep=keep) as directory:
        yield TrainingRun(recipe, plan, recipe.load_examples(plan, directory), directory)


@contextmanager
def open_workspace(root: Path, key: object, *, keep: bool) -> Iterator[Path]:
    """Yields a locked directory, named by the digest of `repr(key)` and of edgevox's code.

    It holds voice data, so only its owner can read it. Unless `keep` is set, a completed run deletes it.
    """
    digest = hashlib.sha256(repr((key, torch.__version__)).encode())
    for package in (edgevox, edgevox_trainer):
        for path in sorted(Path(inspect.getfile(package)).parent.rglob("*")):
            if path.suffix in (".py", ".json", ".onnx"):  # the last two are the detector and the classifier
                digest.update(path.read_bytes())
    directory = root.resolve() / f"run-{digest.hexdigest()[:16]}"
    if directory.exists():
        log.info("Resuming from %s.", directory)
    elif any(root.glob("run-*")):
        log.info("The checkpoints in %s are of another configuration, data or code: starting anew.", root)
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        lock = FileLock(directory / "lock").acquire(blocking=False)
    except Timeout as error:
        raise EdgevoxError(f"Another run is using {directory}: wait for it, or stop it.") from error
    except OSError as error:
        raise EdgevoxError(f"Cannot write {root} ({error.strerror}): choose another directory.") from error
    with lock:
        yield directory
    if not keep:
        shutil.rmtree(directory)
        with suppress(OSError):  # It may hold another run.
            root.rmdir()


def compute_data_digests(recordings: Sequence[Recording], acoustics: AcousticLibrary) -> dict[str, str]:
    """Returns a SHA-256 for each corpus, and for each non-empty part of the acoustic library."""
    digests = compute_corpus_digests(recordings)
    for kind, clips in vars(acoustics).items():
        digest = hashlib.sha256()
        for clip in clips:
            digest.update(clip.source.encode(errors="replace") + clip.samples.tobytes())
            digests[f"acoustics.{kind}"] = digest.hexdigest()
    return digests


def build_model(
    recipe: Recipe, job: Job[Any], directory: Path, name: str, command: str, results: Mapping[str, float]
) -> tuple[Model, TrainedModel]:
    """Trains, calibrates and exports a model. A kill never leaves an uncalibrated one in `directory`."""
    job.work_directory.mkdir(exist_ok=True)
    with FileLock(job.work_directory / "lock"):  # A worker of a killed run may still write checkpoints.
        trained = recipe.train(job)
    job.trainer.log("calibrating")
    trials = list(trained.trials)
    if trained.validation:
        with export_draft_model(
            job.work_directory, trained.front_end, trained.network, trained.windows
        ) as draft:
            trials += map_chunks(
                lambda examples: run_trials(draft, examples, job.acoustics, job.settings.seed),
                trained.validation,
                job.jobs,
                "Calibrating",
            )
    calibration, thresholds = trained.decision or fit_decision(trials, recipe.config.calibration)
    recordings = trained.recordings or [example.recording for example in job.examples]
    parent = job.init.card.training if job.init else None
    corpora = [*(parent.corpora if parent else ()), *(recording.corpus for recording in recordings)]
    metadata = ModelMetadata(
        name=name,
        windows=trained.windows,
        normalisation=trained.normalisation,
        has_severity=trained.has_severity,
        calibration=calibration,
        gates=thresholds,
        speech=trained.speech,
        training=TrainingInfo(
            corpora=tuple(dict.fromkeys(corpora)),
            command=command,
            heard=compute_training_digests(recordings, parent.heard if parent else ()),
            not_covered=recipe.not_covered,
            recipe=recipe.name,
            results=dict(results),
            config=recipe.config.model_dump(mode="json"),
            data_sha256=compute_data_digests(recordings, job.acoustics),
        ),
    )
    model = export_model(
        directory, trained.front_end, trained.network, metadata, occlusion=not trained.speech
    )
    if metrics := job.trainer.read_metrics():
        write_atomic(directory / METRICS_FILE, metrics.encode())
    return model, trained


def _list_recipe_sources(recipe: Recipe) -> list[Path]:
    """Returns the modules of the recipe's classes and those beside them, which may define its network."""
    modules = (inspect.getmodule(base) for base in type(recipe).__mro__ if issubclass(base, Recipe))
    directories = {Path(file).parent for module in modules if (file := getattr(module, "__file__", None))}
    return sorted(path for directory in directories for path in directory.glob("[!.]*.py"))
