"""Scores recordings with an exported model through the daemon's pipeline, clean and in noise."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from edgevox.audio.sources import AudioBlock
from edgevox.core.types import RATE_HZ
from edgevox.hearing.candidate import Vowel
from edgevox.hearing.segmenter import find_vowels
from edgevox.inference.model import Model
from edgevox.inference.runtime import Runtime, open_runtime
from edgevox.inference.scorer import Score, WindowScorer
from edgevox.schemas.results import OperatingPoint, Result
from edgevox.screening.pipeline import Pipeline
from edgevox.screening.vowel_task import TaskOptions, VowelTask
from edgevox.verdict.pooling import pool_results
from edgevox_trainer.augmentation.acoustics import AcousticLibrary
from edgevox_trainer.augmentation.scenes import Scene
from edgevox_trainer.corpora.examples import Example, create_recording_rng
from edgevox_trainer.corpora.files import read_audio_blocks
from edgevox_trainer.corpora.recording import Recording, group_by_visit
from edgevox_trainer.evaluation.calibration import MAX_SNR_DB, Trial
from edgevox_trainer.evaluation.predictions import CLEAN, Prediction
from edgevox_trainer.parallel import map_chunks
from edgevox_trainer.progress import track_progress

CONDITIONS: Mapping[str, Scene | None] = {CLEAN: None, "20 dB": Scene(20), "10 dB": Scene(10)}
EMPTY_LIBRARY = AcousticLibrary()
SWEEP_STEP_DB = 3  # Gives each speaker two trials in each SNR_WINDOW_DB.

TrialVowel = tuple[Vowel, str | None]  # The string is `Trial.corpus`. None sets `Trial.snr_sweep_only`.
TrialGenerator = Callable[[Example, AcousticLibrary, Generator], Iterable[TrialVowel]]


def predict_examples(
    model: Model,
    examples: Iterable[Example],
    *,
    acoustics: AcousticLibrary = EMPTY_LIBRARY,
    seed: int = 0,
    operating_point: OperatingPoint = "balanced",
    occlusion: bool = False,
    jobs: int = 1,
) -> list[Prediction]:
    """Returns a prediction for each visit at normal pitch in each of CONDITIONS.

    The noise depends on `seed`, not on the model. With `occlusion`, clean predictions get an occlusion map if
    the model has the fast differential graph.
    """
    graph = model.card.occlusion
    occlusion = occlusion and graph is not None and graph.method == "differential"
    normal_pitch = (example for example in examples if example.recording.pitch == "normal")

    def predict_visits(visits: Sequence[Sequence[Example]]) -> Iterator[Prediction]:
        with open_runtime(model, "cpu", occlusion=occlusion) as runtime:
            for visit in track_progress(visits, "Scoring"):
                for condition, scene in CONDITIONS.items():
                    options = TaskOptions(operating_point, measures=False, occlusion=occlusion and not scene)
                    task = VowelTask(runtime, options)
                    if scene:
                        prediction = _predict_noisy(task, visit, scene, acoustics, seed)
                    else:
                        prediction = _predict_clean(task, visit)
                    yield replace(prediction, condition=condition)

    visits = group_by_visit(normal_pitch, lambda example: example.recording)
    return map_chunks(predict_visits, visits, jobs, "Scoring")


def _predict_clean(task: VowelTask, visit: Sequence[Example]) -> Prediction:
    """Returns the prediction for the unmodified files, with the spectrogram of the longest vowel."""
    results: list[Result] = []
    for path in (example.recording.path for example in visit):
        results += Pipeline(task, str(path)).screen(read_audio_blocks(path))
    prediction = _pool_visit(task, visit[0].recording, results)
    main_result = max(results, key=lambda result: result.measures.duration_s or 0)
    if explanation := task.compute_explanation(main_result):
        grid = np.array(explanation.map.grid, np.float32)
        return replace(prediction, spectrogram=explanation.spectrogram.levels_db, occlusion=grid)
    vowels = [vowel for example in visit for vowel in example.vowels]
    vowel = max(vowels, key=lambda vowel: vowel.duration_s, default=None)
    if vowel is None or (score := _score_vowel(task.runtime, vowel, keep_window=True)) is None:
        return prediction
    assert score.window is not None
    band_count = len(task.runtime.model.card.front_end.band_hz)
    return replace(prediction, spectrogram=score.window[:, :band_count].T)


def _predict_noisy(
    task: VowelTask, visit: Sequence[Example], scene: Scene, acoustics: AcousticLibrary, seed: int
) -> Prediction:
    results: list[Result] = []
    for example in visit:
        rng = create_recording_rng(example.recording, seed)
        for vowel in example.vowels:
            samples = scene.render_audio(vowel.samples, acoustics, rng)
            results += Pipeline(task, "scene").screen([AudioBlock(samples[:, None], RATE_HZ)])
    return _pool_visit(task, visit[0].recording, results)


def _pool_visit(task: VowelTask, recording: Recording, results: Sequence[Result]) -> Prediction:
    """Pools a visit's attempts. The verdict respects the SNR limit; the probability ignores it."""
    threshold = task.runtime.model.card.gates.cutoffs[task.options.operating_point].threshold
    if not results:
        return Prediction(recording, 0, CLEAN, None, threshold, "inconclusive", "no_vowel")
    outcome = pool_results(results)
    ungated = pool_results([result.model_copy(update={"reason": None}) for result in results])
    return Prediction(
        recording, 0, CLEAN, ungated.probability, threshold, outcome.verdict, outcome.reason, ungated.severity
    )


def generate_snr_sweep(example: Example, acoustics: AcousticLibrary, rng: Generator) -> Iterator[TrialVowel]:
    """Yields each vowel as recorded, then one noisy copy per SWEEP_STEP_DB for fitting the SNR limit."""
    yield from ((vowel, "") for vowel in example.vowels)
    for index, snr_db in enumerate(range(0, MAX_SNR_DB, SWEEP_STEP_DB)):
        scene = Scene(snr_db + rng.uniform(0, SWEEP_STEP_DB))
        samples = scene.render_audio(example.vowels[index % len(example.vowels)].samples, acoustics, rng)
        yield from ((vowel, None) for vowel in find_vowels(samples))


def run_trials(
    model: Model,
    examples: Sequence[Example],
    acoustics: AcousticLibrary,
    seed: int,
    generate_vowels: TrialGenerator = generate_snr_sweep,
) -> Iterator[Trial]:
    """Yields the uncalibrated score of each vowel that `generate_vowels` derives from each example."""
    with open_runtime(model, "cpu") as runtime:
        for example in examples:
            recording = example.recording
            for vowel, group in generate_vowels(example, acoustics, create_recording_rng(recording, seed, 1)):
                if (score := _score_vowel(runtime, vowel)) is not None:
                    yield Trial(
                        logit=score.logit,
                        pathological=recording.pathological,
                        speaker=recording.speaker,
                        snr_db=vowel.snr_db,
                        corpus=group or "",
                        snr_sweep_only=group is None,
                    )


def _score_vowel(runtime: Runtime, vowel: Vowel, *, keep_window: bool = False) -> Score | None:
    if vowel.duration_s < runtime.model.card.windows.shortest_vowel_s:
        return None
    return WindowScorer(runtime, vowel.ambient_dbfs).finish_vowel(vowel.samples, keep_window=keep_window)
