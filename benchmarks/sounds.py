"""Verdict counts for other sounds, degraded healthy voices and real /a/, with and without the classifier.

`python -m benchmarks.sounds --data DATA --gates GATES`, where GATES is the output of `edgevox-train gate` on
DATA's pvqd/, svd/, coswara/, noise/, speech/ and rooms/. The detector and the classifier are out of fold, and
were not trained on voiced/, minsk/ or common-voice/. With `--without-pvqd`, GATES was trained without pvqd/
too, and only those four corpora are screened.
"""

import subprocess
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import click
import numpy as np
import soundfile
from scipy.signal import butter, sosfilt

from benchmarks.accuracy.dataset import FOLDS, SCENES, SENTENCES, VowelDataset, load_unseen_voices, read_marks
from benchmarks.accuracy.screening import Screener, find_overlapping_result, load_fold_detectors
from benchmarks.accuracy.tables import print_table
from edgevox.audio.files import preprocess_blocks, read_blocks, read_mono
from edgevox.core.types import RATE_HZ
from edgevox.hearing.sound_classifier import SHIPPED_CLASSIFIER_PATH, SoundClassifier
from edgevox.hearing.vowel_detector import SHIPPED_DETECTOR_PATH, load_detector
from edgevox.inference.model import load_model
from edgevox.inference.runtime import open_runtime
from edgevox.synthesis.scene import synthesize_noise
from edgevox.synthesis.voice import Voice, vowel
from edgevox_trainer.augmentation.acoustics import compute_rms
from edgevox_trainer.augmentation.scenes import LEAD_SAMPLES, Scene
from edgevox_trainer.corpora.pvqd import PVQD
from edgevox_trainer.datasets.folds import list_labelled_files

CODECS = {
    "Opus at 8 kbit/s": "-c:a libopus -b:a 8k -f ogg",
    "AAC at 32 kbit/s": "-ar 44100 -c:a aac -b:a 32k -f ipod",
}
NOISE_CONDITIONS = ("20 dB, room", "10 dB", "20 dB, no lead-in", "10 dB, no lead-in")
SVD_STRIDE = 4  # SVD outnumbers the other corpora, so only every fourth speaker is degraded.
SEVERE_RATINGS = (50, 70)  # CAPE-V
QUIET_SCENE = Scene(45)


class VerdictCounter:
    """Counts verdicts and reasons per row, without and with the sound classifier."""

    def __init__(self):
        self.screeners = ()
        self._rows = defaultdict(lambda: (Counter(), Counter()))

    def screen_audio(self, audio):
        """Returns each screener's results. `audio` is samples or blocks."""
        screen = Screener.screen_blocks if isinstance(audio, list) else Screener.screen_samples
        return [screen(screener, audio) for screener in self.screeners]

    def add_results(self, rows, corpus, screener_results, span=None):
        """Counts each screener's result in `span`, or else its highest-ranked one."""
        for index, results in enumerate(screener_results):
            best = max(results, key=_rank_result, default=None)
            result = find_overlapping_result(results, span) if span else best
            for row in rows:
                self._rows[row, corpus][index][result.reason or result.verdict if result else "no_vowel"] += 1

    def count_result(self, row, corpus, audio):
        self.add_results([row], corpus, self.screen_audio(audio))

    def print_rows(self):
        head = [
            "Sound",
            "From",
            "Number",
            "Flagged / typical, no classifier",
            "Flagged / typical",
            "The others",
        ]
        lines = []
        for (row, corpus), (before, after) in sorted(self._rows.items()):
            others = [
                f"{reason} {n}"
                for reason, n in after.most_common()
                if reason not in ("pathological", "healthy")
            ]
            verdicts = [f"{counts['pathological']} / {counts['healthy']}" for counts in (before, after)]
            lines.append([row, corpus, after.total(), *verdicts, ", ".join(others)])
        print_table(head, *lines)


def _rank_result(result):
    return result.verdict == "pathological", result.verdict == "healthy", result.end_s - result.start_s


def add_vibrato(voice, cents, rate_hz=5.5):
    instants = np.arange(len(voice))
    ratios = 2 ** (cents / 1200 * np.sin(2 * np.pi * rate_hz * instants / RATE_HZ))
    return np.interp(np.cumsum(ratios), instants, voice).astype(np.float32)


def mix_voices(voice, other, attenuation_db):
    length = min(len(voice), len(other))
    return voice[:length] + other[:length] * np.float32(
        compute_rms(voice) / compute_rms(other) * 10 ** (-attenuation_db / 20)
    )


def screen_degraded_voice(counter, corpus, voice, other, acoustics, rng):
    """Screens one healthy /a/, clean and with each degradation."""
    middle = voice[len(voice) // 8 :]
    sounds = {
        "alone": voice,
        "with a second as loud": mix_voices(voice, other, 0),
        "with a second 6 dB down": mix_voices(voice, other, 6),
        "with a vibrato of 50 cents": add_vibrato(voice, 50),
        "with a vibrato of 100 cents": add_vibrato(voice, 100),
        "low-passed to a hum": sosfilt(butter(4, 350, fs=RATE_HZ, output="sos"), middle).astype(np.float32),
        "cut to its first half second": voice[: RATE_HZ // 2],
    }
    scenes = {name: QUIET_SCENE.render_audio(audio, acoustics, rng) for name, audio in sounds.items()}
    scenes["trimmed, at 5 dB SNR"] = Scene(5, lead_in=False).render_audio(voice, acoustics, rng)
    for name, scene in scenes.items():
        counter.count_result(f"Healthy /a/ {name}", corpus, scene)
    with tempfile.TemporaryDirectory() as directory:
        plain, coded = Path(directory, "plain.wav"), Path(directory, "coded")
        soundfile.write(plain, scenes["alone"], RATE_HZ)
        for name, codec in CODECS.items():
            subprocess.run(["ffmpeg", "-v", "error", "-y", "-i", plain, *codec.split(), coded], check=True)
            blocks = list(read_blocks(coded))
            counter.count_result(f"Healthy /a/ through {name}", corpus, blocks)
            counter.count_result(
                f"Healthy /a/ through {name}, then saved as WAV", corpus, preprocess_blocks(blocks)
            )


def screen_real_voices(counter, voices, acoustics, rng):
    healthy = defaultdict(list)
    for index, voice in enumerate(voice for voice in voices if voice.recording.pitch == "normal"):
        recording, corpus = voice.recording, voice.recording.corpus.name
        groups = ["Patients'" if recording.pathological else "Healthy"]
        groups += [f"Rated above {limit}:" for limit in SEVERE_RATINGS if (recording.severity or 0) > limit]
        sampled = corpus != "SVD" or index % SVD_STRIDE == 0
        results = counter.screen_audio(voice.samples)
        counter.add_results(
            [f"{group} /a/, as recorded" for group in groups], corpus, results, voice.spans["/a/"]
        )
        if "/i/" in voice.spans:
            counter.add_results(["Other vowel: ee"], corpus, results, voice.spans["/i/"])
        for condition in NOISE_CONDITIONS if sampled else ():
            audio = voice.render_scene(condition, acoustics)
            rows = [f"{group} /a/, at {condition}" for group in groups]
            counter.add_results(rows, corpus, counter.screen_audio(audio), (0, len(audio)))
        if sampled and not recording.pathological:
            healthy[corpus].append(np.trim_zeros(voice.vowel))
        for name, task in {"ee": "i_n", "oo": "u_l"}.items():
            if (
                corpus == "SVD"
                and (path := recording.path.with_stem(recording.path.stem[:-3] + task)).exists()
            ):
                counter.count_result(f"Other vowel: {name}", corpus, read_mono(path))
    for corpus, vowels in healthy.items():
        for index, voice in enumerate(vowels):
            screen_degraded_voice(counter, corpus, voice, vowels[index - 1], acoustics, rng)


def screen_other_sounds(counter, labelled, acoustics):
    for path in labelled:
        row = f"Other vowel: {path.stem}" if len(path.stem) == 2 else f"No vowel: {path.stem}"
        counter.count_result(row, "Coswara", read_mono(path))
    for clip in acoustics.backgrounds + acoustics.events + acoustics.speech:
        padded = np.pad(clip.samples, (LEAD_SAMPLES, RATE_HZ // 2))
        padded += synthesize_noise(
            len(padded) / RATE_HZ, level_dbfs=20 * np.log10(compute_rms(clip.samples)) - 40
        )
        counter.count_result("No vowel: noise and talk, as files", "ESC-50, LibriSpeech", clip.samples)
        counter.count_result("No vowel: noise and talk, in a quiet room", "ESC-50, LibriSpeech", padded)


def screen_talk(counter, corpus, sentences, acoustics, rng):
    for samples in sentences:
        counter.count_result("No vowel: a sentence, as recorded", corpus, samples)
        noisy = SCENES["20 dB, room"].render_audio(samples, acoustics, rng)
        counter.count_result("No vowel: a sentence, at 20 dB, room", corpus, noisy)


def screen_phones_and_falsetto(counter, data, acoustics, rng):
    for path in sorted((data / "minsk").glob("*_[ai].*")):
        counter.count_result(
            "Patients' /a/, as recorded" if path.stem[-1] == "a" else "Other vowel: ee",
            "Minsk",
            read_mono(path),
        )
    for pitch_hz in range(400, 701, 25):
        falsetto = vowel(Voice(pitch_hz=pitch_hz, formant_scale=1.15), 2, seed=pitch_hz)
        for audio in (falsetto, QUIET_SCENE.render_audio(falsetto, acoustics, rng)):
            counter.count_result("Falsetto /a/, 400 to 700 Hz", "synthetic", audio)


def screen_fold(counter, runtime, dataset, data, gates, fold):
    (detector, classifier), acoustics = load_fold_detectors(gates, fold), dataset.held_out[fold]
    counter.screeners = Screener(runtime, detector, None), Screener(runtime, detector, classifier)
    voices = [voice for voice in dataset.voices if voice.fold == fold]
    screen_real_voices(counter, voices, acoustics, np.random.default_rng(fold))
    screen_other_sounds(counter, list_labelled_files([data / "coswara"], fold, FOLDS), acoustics)


def screen_unseen_corpora(counter, runtime, dataset, data, gates, is_pvqd_unseen):
    rng, acoustics = np.random.default_rng(FOLDS), dataset.acoustics
    detector = load_detector(gates / SHIPPED_DETECTOR_PATH.name)
    classifier = SoundClassifier(gates / SHIPPED_CLASSIFIER_PATH.name)
    counter.screeners = Screener(runtime, detector, None), Screener(runtime, detector, classifier)
    screen_real_voices(counter, load_unseen_voices(data / "voiced"), acoustics, rng)
    screen_phones_and_falsetto(counter, data, acoustics, rng)
    clips = map(read_mono, sorted((data / "common-voice").rglob("*.mp3")))
    screen_talk(counter, "Common Voice", clips, acoustics, rng)
    if is_pvqd_unseen:
        voices = [voice for voice in dataset.voices if voice.recording.corpus == PVQD]
        screen_real_voices(counter, voices, acoustics, rng)
        marks = read_marks(data / "pvqd-task-times.csv")
        sentences = (
            voice.samples[slice(*span)]
            for voice in voices
            for task, span in marks[voice.recording.speaker].items()
            if task in SENTENCES
        )
        screen_talk(counter, PVQD.name, filter(np.any, sentences), acoustics, rng)


@click.command()
@click.option("--data", required=True, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--gates", required=True, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--without-pvqd", is_flag=True, help="GATES was trained without PVQD.")
def main(data, gates, without_pvqd):
    dataset, counter = VowelDataset(data), VerdictCounter()
    with open_runtime(load_model("kiosk"), "cpu") as runtime:
        for fold in () if without_pvqd else range(FOLDS):
            screen_fold(counter, runtime, dataset, data, gates, fold)
        screen_unseen_corpora(counter, runtime, dataset, data, gates, without_pvqd)
    counter.print_rows()


if __name__ == "__main__":
    main()
