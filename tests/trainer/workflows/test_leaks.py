"""No data of a held-out speaker may reach the model that scores them."""

import csv
import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import soundfile

from edgevox.core.types import RATE_HZ
from edgevox.inference.model import load_model
from edgevox.synthesis.voice import HEALTHY, HOARSE, vowel
from edgevox_trainer.augmentation.acoustics import AcousticLibrary, Clip
from edgevox_trainer.corpora.examples import Example
from edgevox_trainer.corpora.splits import assign_folds, select_held_out_speakers
from edgevox_trainer.recipes.base import RunPlan
from edgevox_trainer.recipes.settings import Settings
from edgevox_trainer.recipes.speech import SpeechRecipe
from edgevox_trainer.workflows.cross_validation import get_fold_model_directory
from edgevox_trainer.workflows.run import TrainingRun, plan_run
from tests.support.corpus import write_rows, write_table_corpus
from tests.trainer.recipes.recordings import make_recording
from tests.trainer.workflows.small import SMALL_MODEL, SmallRecipe, run_trainer

pytestmark = pytest.mark.usefixtures("no_charts")

SPEAKERS, RECORDINGS_PER_SPEAKER = 32, 4


@pytest.fixture(scope="module")
def random_label_rows(tmp_path_factory):
    """Rows of (path, speaker, label), where each speaker has a distinct voice and a random label."""
    directory, rng, rows = tmp_path_factory.mktemp("random"), np.random.default_rng(0), []
    for speaker, label in enumerate(rng.permutation(["healthy", "pathological"] * (SPEAKERS // 2))):
        voice = replace(HEALTHY, pitch_hz=rng.uniform(90, 300), formant_scale=rng.uniform(0.85, 1.25))
        for index in range(RECORDINGS_PER_SPEAKER):
            path = directory / f"{speaker}-{index}.wav"
            soundfile.write(path, vowel(voice, 0.6, seed=len(rows)), RATE_HZ)
            rows.append((path, f"s{speaker}", label))
    return rows


def run_cv(table, directory, *options):
    run_trainer("cv", SMALL_MODEL, "--corpus", table, "--out", directory, "--folds=2", "--jobs=1", *options)


def compute_cv_auc(directory, rows):
    table = write_rows(directory / "corpus.csv", [("path", "speaker", "label"), *rows])
    run_cv(table, directory / "cv", "--epochs=60")  # enough to memorise the training speakers
    return json.loads((directory / "cv" / "report.json").read_text())["metrics"]["auc"]["value"]


def make_run(examples, acoustics, fold_count, test_folds, directory):
    plan = RunPlan(Settings("small", ()), None, [], acoustics, {}, None, [], fold_count, test_folds, jobs=1)
    return TrainingRun(SmallRecipe(), plan, examples, directory)


def test_random_labels_score_at_chance(random_label_rows, tmp_path):
    assert compute_cv_auc(tmp_path, random_label_rows) == pytest.approx(0.5, abs=0.2)  # two standard errors


def test_random_labels_leak_without_speaker_grouping(random_label_rows, tmp_path):
    assert compute_cv_auc(tmp_path, [(path, path.stem, label) for path, _, label in random_label_rows]) > 0.8


def test_fold_model_does_not_depend_on_its_held_out_audio(tmp_path):
    table = write_table_corpus(tmp_path, speaker_count=8, duration_s=0.8)

    def run_first_fold(directory):
        run_cv(table, directory, "--only-fold=1")
        rows = list(csv.DictReader((directory / "predictions.csv").read_text().splitlines()))
        return load_model(get_fold_model_directory(directory, 1)).digest, rows

    before, rows = run_first_fold(tmp_path / "before")
    for seed, row in enumerate(rows):
        soundfile.write(row["path"], vowel(HOARSE, 1, seed=900 + seed, level_dbfs=-35), RATE_HZ)
    after, other_rows = run_first_fold(tmp_path / "after")
    assert other_rows != rows
    assert after == before  # The card's digest covers the weights, normalisation, calibration and cut-offs.


@pytest.mark.parametrize("seed", range(10))
def test_folds_are_stratified_with_disjoint_speakers_and_noise(seed, tmp_path):
    rng = np.random.default_rng(seed)
    fold_count, healthy_count = rng.integers(2, 7), rng.integers(7, 20)
    examples = [
        Example(make_recording(f"s{speaker}", speaker >= healthy_count, index), vowels=("a",))
        for speaker in range(50)
        for index in range(rng.integers(1, 5))
    ]
    acoustics = AcousticLibrary(backgrounds=tuple(Clip(f"n{index // 2}", np.ones(1)) for index in range(20)))
    test_folds = assign_folds([example.recording for example in examples], fold_count, seed)
    run, tested = make_run(examples, acoustics, fold_count, test_folds, tmp_path), Counter()
    for fold in range(fold_count):
        job, (held_out, test_acoustics) = run.create_job(fold, 1), run.select_test_data(fold)
        tested.update(held_out)
        training_speakers, test_speakers = (
            {example.recording.speaker for example in side} for side in (job.examples, held_out)
        )
        assert (len(training_speakers | test_speakers), training_speakers & test_speakers) == (50, set())
        healthy_tested = sum(int(speaker[1:]) < healthy_count for speaker in test_speakers)
        assert healthy_tested - healthy_count // fold_count in (0, 1)
        training_noise, test_noise = (
            {clip.source for clip in side.backgrounds} for side in (job.acoustics, test_acoustics)
        )
        assert test_noise
        assert not training_noise & test_noise
    assert tested == Counter(examples)


def test_babble_of_a_test_fold_contains_no_training_speaker(tmp_path):
    table = write_table_corpus(tmp_path, speaker_count=6, duration_s=0.8)
    header, *rows = table.read_text().splitlines()
    table.write_text("\n".join([f"{header},task", *(f"{row},both" for row in rows)]))
    (librispeech := tmp_path / "librispeech").mkdir()
    for speaker in range(12):
        soundfile.write(librispeech / f"{speaker}-1-0000.wav", vowel(HEALTHY, 0.5, seed=speaker), RATE_HZ)
    plan = plan_run(SpeechRecipe(), Settings("speech", (table, librispeech), speech=(librispeech,)), 3)
    for fold in range(3):
        babble = plan.acoustics.split(fold, 3)[1].speech
        assert [plan.test_folds[f"librispeech:{clip.source}"] for clip in babble] == [fold] * 4


def test_training_speakers_of_the_parent_train_in_every_fold_and_test_in_none(tmp_path):
    table = write_table_corpus(tmp_path, speaker_count=12, duration_s=0.8)
    (subset := tmp_path / "subset.csv").write_text("".join(table.read_text().splitlines(keepends=True)[:5]))
    run_trainer(
        "fit", SMALL_MODEL, "--corpus", subset, "--out", tmp_path / "parent", "--epochs=1", "--jobs=1"
    )
    recipe, settings = SmallRecipe(), Settings("small", (table,), init=str(tmp_path / "parent"))
    plan = plan_run(recipe, settings, fold_count=2)
    examples = [Example(recording, vowels=("a",)) for recording in plan.recordings]
    run = TrainingRun(recipe, plan, examples, tmp_path)
    assert Counter(example for fold in (0, 1) for example in run.select_test_data(fold)[0]) == Counter(
        examples[4:]
    )
    assert all(set(examples[:4]) <= set(run.create_job(fold, 1).examples) for fold in (0, 1))


def test_folds_depend_on_the_seed_and_not_on_the_row_order():
    recordings = [make_recording(f"s{speaker}", speaker % 2) for speaker in range(20)]
    folds = assign_folds(recordings, 5, 0)
    assert folds == assign_folds(recordings[::-1], 5, 0) != assign_folds(recordings, 5, 1)


def test_validation_split_holds_out_its_fraction_of_both_classes():
    recordings = [make_recording(f"s{speaker}", speaker >= 2) for speaker in range(42)]
    held_out = select_held_out_speakers(recordings, 0.2, 0)
    assert Counter(int(speaker[1:]) >= 2 for speaker in held_out) == {False: 1, True: 8}
