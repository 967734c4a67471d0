"""The interface between a model and the workflows that cross-validate and fit it."""

import hashlib
import json
import logging
import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, Generic, TypeVar

from edgevox.core.errors import EdgevoxError
from edgevox.inference.model import Model, ModelTask, load_model
from edgevox.schemas.model_card import (
    Calibration,
    DecisionThresholds,
    Normalisation,
    SpeechMetadata,
    WindowSpec,
)
from edgevox_trainer.augmentation.acoustics import AcousticLibrary
from edgevox_trainer.configs import Config, Overrides, load_config, read_config_file
from edgevox_trainer.corpora.examples import Example, load_examples
from edgevox_trainer.corpora.manifest import Manifest
from edgevox_trainer.corpora.recording import Recording
from edgevox_trainer.corpora.splits import find_training_speakers, require_trainable
from edgevox_trainer.evaluation.calibration import CalibrationTargets, Trial
from edgevox_trainer.evaluation.predictions import Prediction
from edgevox_trainer.evaluation.scoring import predict_examples
from edgevox_trainer.models.base import FrontEndModule, Network
from edgevox_trainer.parallel import map_chunks
from edgevox_trainer.recipes.settings import RECIPES, Settings
from edgevox_trainer.training.loop import Trainer

log = logging.getLogger(__name__)

ExampleT = TypeVar("ExampleT")  # `Example` for a vowel model; any type with a `recording`


class RecipeConfig(Config):
    calibration: CalibrationTargets = CalibrationTargets()


@dataclass(frozen=True)
class RunPlan:
    """The validated inputs of a run, before any audio is segmented."""

    settings: Settings
    manifest: Manifest
    recordings: Sequence[Recording]  # those of the manifest that the recipe selected
    acoustics: AcousticLibrary
    data_digests: Mapping[str, str]  # of the manifest's corpora and of `acoustics`
    init: Model | None
    vowel_models: Sequence[Model]  # empty unless the recipe's task is speech
    fold_count: int | None  # None without cross-validation
    test_folds: Mapping[str, int]  # by speaker, from 0. A training speaker of `init` is in none.
    jobs: int  # processes


@dataclass(frozen=True)
class Job(Generic[ExampleT]):
    """One model to train. It contains none of the speakers, noises and rooms that will test the model."""

    label: str  # such as "fold 2 of 5"
    examples: Sequence[ExampleT]
    acoustics: AcousticLibrary
    settings: Settings
    init: Model | None  # the model to fine-tune
    work_directory: Path  # private to this job; it survives a kill, and changes with any input
    cache_directory: Path  # shared by a run's folds, so only for data that depends on a single recording
    jobs: int = 1  # processes for data preparation
    vowel_model: Model | None = None  # for a speech model: the one that it is fused with

    @property
    def trainer(self) -> Trainer:
        return Trainer(self.work_directory, self.label, self.settings.seed, self.settings.device)

    def find_parent_speakers(self, recordings: Sequence[Recording]) -> set[str]:
        """Returns the speakers that `init` was trained on, who must not be used for calibration."""
        return set(find_training_speakers(self.init.card, recordings)) if self.init else set()


@dataclass(frozen=True)
class TrainedModel:
    """A model before export. Without `decision`, it is calibrated on `trials` and `validation` together."""

    front_end: FrontEndModule
    network: Network
    windows: WindowSpec
    normalisation: Normalisation
    has_severity: bool = False
    trials: Sequence[Trial] = ()  # the recipe's out-of-fold scores
    validation: Sequence[Example] = ()  # not trained on; the exported model scores them, clean and in noise
    training_loss: Sequence[float] = ()  # per epoch
    validation_loss: Sequence[float] = ()
    decision: tuple[Calibration, DecisionThresholds] | None = None
    speech: SpeechMetadata | None = None
    recordings: Sequence[Recording] = ()  # all that were trained on, if an example has more than one


class Recipe(ABC):
    """Defines one model. Only `train` is required: the other methods suit any model of sustained vowels."""

    name: ClassVar[str]
    not_covered: ClassVar[str]  # for the card: the populations and inputs that the model is not valid for
    task: ClassVar[ModelTask] = "vowel"
    config_class: ClassVar[type[RecipeConfig]] = RecipeConfig
    config_path: ClassVar[Path | None] = None  # TOML file with the values of `config_class`

    def __init__(self, overrides: Overrides | None = None, *, fine_tuning: bool = False) -> None:
        defaults = read_config_file(self.config_path) if self.config_path else {}
        self.config = load_config(self.config_class, defaults, overrides or {}, fine_tuning=fine_tuning)

    @abstractmethod
    def train(self, job: Job[Any]) -> TrainedModel:
        """Trains the model. After a kill it is called again, and resumes from `job.trainer`'s checkpoints."""

    @classmethod
    def get_inherited_config(cls, parent: Model) -> Overrides:
        """Returns the configuration values of `parent` that fine-tuning cannot change."""
        return {}

    def select_recordings(self, recordings: Sequence[Recording], seed: int) -> Sequence[Recording]:
        """Returns the recordings to train and test on."""
        return recordings

    def load_examples(self, plan: RunPlan, work_directory: Path) -> Sequence[Any]:
        """Returns the examples of all folds, including unusable ones, which a test counts as inconclusive."""
        examples = map_chunks(load_examples, plan.recordings, plan.jobs, "Finding vowels")
        if paths := [example.recording.path for example in examples if not example.vowels]:
            log.warning("%d recordings contain no sustained vowel, such as %s.", len(paths), paths[0])
            try:
                require_trainable(
                    [example.recording for example in examples if example.vowels], plan.fold_count
                )
            except EdgevoxError as error:
                raise EdgevoxError(f"{len(paths)} recordings contain no vowel. {error}") from error
        return examples

    def select_training_examples(self, examples: Sequence[Any]) -> Sequence[Any]:
        """Returns `Job.examples` for these loaded examples."""
        return [example for example in examples if example.vowels]

    def predict(
        self, model: Model, examples: Sequence[Any], acoustics: AcousticLibrary, job: Job[Any]
    ) -> list[Prediction]:
        """Scores held-out examples through the daemon's pipeline, clean and in noise from `acoustics`."""
        seed, occlusion = job.settings.seed, model is not job.init
        return predict_examples(
            model, examples, acoustics=acoustics, seed=seed, occlusion=occlusion, jobs=job.jobs
        )


def append_working_directory_to_path() -> None:
    """Makes a user's recipe importable. An installed script does not search the working directory."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def load_recipe(settings: Settings) -> Recipe:
    """Imports the recipe that `settings.model` names, and resolves its configuration."""
    name = RECIPES.get(settings.model, settings.model)
    hint = f"pass one of {', '.join(RECIPES)}, or package.module:Class for a subclass of Recipe"
    if ":" not in name:
        raise EdgevoxError(f"--model {name} is not a built-in recipe: {hint}.")
    if settings.model not in RECIPES:
        append_working_directory_to_path()
    try:
        recipe_class = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        if settings.model in RECIPES:  # a missing dependency, which the command line explains
            raise
        raise EdgevoxError(f"Cannot import --model {name} ({error}): {hint}.") from error
    if not (isinstance(recipe_class, type) and issubclass(recipe_class, Recipe)):
        raise EdgevoxError(f"--model {name} is not a recipe: {hint}.")
    for attribute in ("name", "not_covered"):
        if not hasattr(recipe_class, attribute):
            raise EdgevoxError(f"--model {name} lacks the class attribute `{attribute}`: define it.")
    for flag, (key, _) in settings.flag_overrides.items():
        if key.partition(".")[0] not in recipe_class.config_class.model_fields:
            raise EdgevoxError(f"{flag} does not apply to {recipe_class.name}: omit it.")
        if settings.init and flag != "--epochs":
            raise EdgevoxError(f"{flag} applies only to a new model: omit it or --init.")
    overrides = {**settings.overrides, **dict(settings.flag_overrides.values())}
    if settings.init is None:
        return recipe_class(overrides)
    for key, value in recipe_class.get_inherited_config(load_model(settings.init, None)).items():
        if overrides.setdefault(key, value) != value:
            raise EdgevoxError(f"--init {settings.init} has {key}={json.dumps(value)}: do not override it.")
    return recipe_class(overrides, fine_tuning=True)


def compute_corpus_digests(recordings: Sequence[Recording]) -> dict[str, str]:
    """Returns a SHA-256 per corpus name, of the audio and all labels. Paths and order do not affect it."""
    rows = defaultdict(list)
    for recording in recordings:
        fields = {
            name: value for name, value in vars(recording).items() if name not in ("path", "row", "corpus")
        }
        rows[recording.corpus.name].append(json.dumps(fields, sort_keys=True))
    return {
        name: hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest() for name, lines in rows.items()
    }
