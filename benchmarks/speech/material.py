"""The visits, their folds, and their encoded speech."""

from hashlib import sha256

from benchmarks.accuracy.dataset import read_marks
from edgevox.audio.sources import AudioBlock
from edgevox.core.types import RATE_HZ
from edgevox.screening.speech_task import find_speech_attempts
from edgevox_trainer.corpora.files import read_recording
from edgevox_trainer.datasets.speech import Visit, VisitSegments, encode_visits
from edgevox_trainer.evaluation.predictions import CLEAN
from edgevox_trainer.recipes.settings import Settings
from edgevox_trainer.recipes.speech import SpeechRecipe
from edgevox_trainer.training.loop import load_or_compute
from edgevox_trainer.workflows.run import TrainingRun, plan_run

FOLDS, SEED = 5, 0
HALVES = (("blue", "hard", "away"), ("egg", "lemon", "peter"))  # PVQD's sentences, by a word of each


def is_design_speaker(speaker):
    """The design was chosen on three speakers in five, picked by this rule."""
    return sha256(speaker.encode()).digest()[0] % 5 < 3


def load_run(data, runs, jobs):
    """The visits are cached in `runs`. Delete it after a change to the pipeline, folds or encoder."""
    runs.mkdir(parents=True, exist_ok=True)
    corpora = tuple(data / name for name in ("pvqd", "svd", "coswara", "speech", "common-voice"))
    settings = Settings(
        "speech", corpora, seed=SEED, **{name: (data / name,) for name in ("noise", "speech", "rooms")}
    )
    recipe = SpeechRecipe()
    plan = plan_run(recipe, settings, FOLDS, jobs)
    return TrainingRun(recipe, plan, recipe.load_examples(plan, runs), runs)


def load_halves(run, data):
    """Returns, for each half of the sentences, the PVQD visits with only those sentences."""
    marks, plan = read_marks(data / "pvqd-task-times.csv"), run.plan

    def encode_half(words):
        visits = []
        for visit in run.examples:
            spans = marks.get(visit.recording.speaker, {})
            if all(word in spans for half in HALVES for word in half):
                samples = read_recording(visit.recording)
                blocks = [AudioBlock(samples[slice(*spans[word]), None], RATE_HZ) for word in words]
                segments = VisitSegments(visit.conditions[CLEAN].vowels, find_speech_attempts(blocks))
                visits.append(Visit(visit.recording, visit.recordings, {CLEAN: segments}))
        encoder, config = run.recipe.load_network(None).layers[0], run.recipe.config.augmentation
        libraries = [plan.acoustics.split(fold, FOLDS)[1] for fold in range(FOLDS)]
        visits = encode_visits(visits, encoder, libraries, plan.test_folds, config, seed=SEED, jobs=plan.jobs)
        return [visit for visit in visits if visit.encoded]

    return load_or_compute(run.directory / "halves.pickle", lambda: [encode_half(words) for words in HALVES])
