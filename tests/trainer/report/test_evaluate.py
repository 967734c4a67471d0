import csv
import json
import re
import shutil

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner

from edgevox.audio.files import read_blocks
from edgevox.inference.model import CARD_FILE, load_model
from edgevox.inference.runtime import open_runtime
from edgevox.schemas.model_card import Calibration
from edgevox.schemas.results import Cutoffs
from edgevox.screening.pipeline import Pipeline
from edgevox.screening.vowel_task import VowelTask
from edgevox.synthesis.scene import synthesize_speech
from edgevox.synthesis.voice import HEALTHY, HOARSE
from edgevox_trainer.cli.main import main
from edgevox_trainer.corpora.manifest import load_manifest
from edgevox_trainer.corpora.splits import compute_training_digests
from tests.support.corpus import write_rows, write_table_corpus, write_vowel

pytestmark = pytest.mark.usefixtures("no_charts")


def run_evaluate(table, output_directory, *models, flags=()):
    arguments = ["evaluate", "--corpus", table, "--out", output_directory, *flags]
    arguments += [f"--model={model.directory}" for model in models]
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def read_report(output_directory):
    return json.loads((output_directory / "report.json").read_text())


@pytest.fixture
def table(tmp_path):
    return write_table_corpus(tmp_path, speaker_count=4)


@pytest.fixture
def model_variant(tiny_model, tmp_path):

    def make_variant(**fields):
        directory = shutil.copytree(tiny_model.directory, tmp_path / "changed")
        (directory / CARD_FILE).write_text(tiny_model.card.model_copy(update=fields).model_dump_json())
        return load_model(directory)

    return make_variant


def test_results_do_not_depend_on_jobs(tiny_model, table, tmp_path):
    for jobs in ("1", "3"):
        assert run_evaluate(table, tmp_path / jobs, tiny_model, flags=["--jobs", jobs]).exit_code == 0
    assert (tmp_path / "1" / "conditions.csv").read_text() == (tmp_path / "3" / "conditions.csv").read_text()


def test_scores_are_those_of_the_daemons_pipeline(tiny_model, table, tmp_path):
    soundfile.write(tmp_path / "hiss.wav", np.random.default_rng(0).normal(0, 0.001, 16_000), 16_000)
    table.write_text(table.read_text() + "hiss.wav,s9,pathological\n")
    result = run_evaluate(table, tmp_path / "out", tiny_model)
    assert result.exit_code == 0, result.output
    assert re.search(r"^Do not deploy .* at this site.*\n\n.* on 5 recordings", result.output, re.MULTILINE)
    assert "0 healthy and 1 pathological recordings have no score" in result.output

    with (tmp_path / "out" / "predictions.csv").open() as file:
        *rows, noise_row = csv.DictReader(file)
    assert (len(rows), noise_row["probability"]) == (4, "")
    with open_runtime(tiny_model, "cpu") as runtime:
        for row in rows:
            (screened,) = Pipeline(VowelTask(runtime), "file").screen(read_blocks(row["path"]))
            assert float(row["probability"]) == pytest.approx(screened.probability, abs=1e-3)
    assert list(read_report(tmp_path / "out")["by_snr"]) == ["clean", "20 dB", "10 dB"]


def test_two_models_are_compared_pair_by_pair(tiny_model, model_variant, table, tmp_path):
    opposite = model_variant(calibration=Calibration(scale=-1))
    assert run_evaluate(table, tmp_path / "out", tiny_model, opposite).exit_code == 0
    first, second = read_report(tmp_path / "out"), read_report(tmp_path / "out" / "second")
    assert (first["comparison"]["rival"], second["model"]) == (opposite.label, opposite.label)
    pair = first["comparison"]["by_snr"]["clean"]
    assert pair["pairs"] == 4
    assert pair["difference"]["auc"]["value"] == 2 * first["metrics"]["auc"]["value"] - 1


def test_training_speakers_of_either_model_are_rejected(tiny_model, model_variant, table, tmp_path):
    digests = compute_training_digests(load_manifest([table]).recordings[:2])
    trained = model_variant(training=tiny_model.card.training.model_copy(update={"heard": digests}))
    result = run_evaluate(table, tmp_path / "out", tiny_model, trained)
    assert result.exit_code == 1
    assert "was trained on 2 of these speakers, such as s0" in result.output
    assert not (tmp_path / "out").exists()

    assert run_evaluate(table, tmp_path / "out", trained, flags=["--skip-heard"]).exit_code == 0
    report = read_report(tmp_path / "out")
    assert (report["speakers"], len(report["left_out"]["a model was trained on this speaker"])) == (2, 2)


def test_verdict_rates_use_the_operating_point_and_pool_visits(tiny_model, model_variant, tmp_path):
    table = write_table_corpus(tmp_path, speaker_count=2, recordings_per_speaker=2)
    lines = table.read_text().splitlines()
    table.write_text("\n".join([lines[0] + ",date", *(line + ",2027-01-04" for line in lines[1:])]))
    always_uncertain = Cutoffs(healthy_below=0, threshold=0, pathological_from=1)
    cutoffs = {**tiny_model.card.gates.cutoffs, "specific": always_uncertain}
    model = model_variant(gates=tiny_model.card.gates.model_copy(update={"cutoffs": cutoffs}))
    assert run_evaluate(table, tmp_path / "out", model, flags=["--operating-point=specific"]).exit_code == 0
    report = read_report(tmp_path / "out")
    assert (report["recordings"], report["metrics"]["sensitivity"]["value"]) == (2, 1)
    assert [report["shares"][f"patients_{outcome}"]["value"] for outcome in ("flagged", "asked_again")] == [
        0,
        1,
    ]


def test_speech_model_is_scored_on_whole_visits(tmp_path):
    rows = [("path", "subject", "label", "task")]
    for number, (label, voice) in enumerate((("healthy", HEALTHY), ("pathological", HOARSE))):
        write_vowel(tmp_path / f"{label}-a.wav", number)
        soundfile.write(tmp_path / f"{label}.wav", synthesize_speech(3, voice=voice, level_dbfs=-35), 16_000)
        rows += [(f"{label}-a.wav", label, label, "vowel"), (f"{label}.wav", label, label, "speech")]
    table, model = write_rows(tmp_path / "visits.csv", rows), load_model("speech", "speech")
    assert run_evaluate(table, tmp_path / "out", model, flags=["--operating-point=specific"]).exit_code == 0
    report = read_report(tmp_path / "out")
    assert (report["recordings"], report["unscored"], report["operating_point"]) == (2, [], "specific")


def test_single_class_corpus_is_rejected(tiny_model, table, tmp_path):
    table.write_text(table.read_text().replace("pathological", "healthy"))
    result = run_evaluate(table, tmp_path / "out", tiny_model)
    assert result.exit_code == 1
    assert "only one class" in result.output
