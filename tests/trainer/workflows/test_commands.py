import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from edgevox.inference.model import load_model
from edgevox_trainer.corpora.manifest import load_manifest
from edgevox_trainer.corpora.splits import find_training_speakers
from edgevox_trainer.export.graphs import load_weights
from edgevox_trainer.models.cdbn_cnn import CdbnCnn
from edgevox_trainer.recipes.base import load_recipe
from edgevox_trainer.recipes.settings import Settings
from edgevox_trainer.workflows import run
from tests.support.corpus import write_table_corpus, write_vowel
from tests.support.daemon import EDGEVOX
from tests.trainer.workflows.small import SMALL_MODEL, run_trainer

pytestmark = pytest.mark.usefixtures("no_charts")

ROOT = Path(__file__).parents[3]


def run_fit(corpus, directory, *options, **expectations):
    return run_trainer("fit", "--corpus", corpus, "--out", directory, "--jobs=1", *options, **expectations)


def test_cv_is_identical_on_any_workers_and_only_a_complete_one_reaches_the_card(eight_speakers, tmp_path):
    variants = {
        "serial": ["--jobs=1"],
        "parallel": ["--jobs=4"],
        "dask": ["--only-fold=1", "--cluster=local"],
    }
    for name, options in variants.items():
        output = run_trainer(
            "cv", SMALL_MODEL, "--folds=2", "--corpus", eight_speakers, "--out", tmp_path / name, *options
        )
        assert ("fold 1 of 2" in output) == (name == "serial")  # A worker logs to its own stderr.
    serial, parallel, dask = (
        list(csv.DictReader((tmp_path / name / "conditions.csv").read_text().splitlines()))
        for name in variants
    )
    assert parallel == serial
    assert dask == [row for row in serial if row["fold"] == "1"]
    assert {row["condition"] for row in parallel} == {"clean", "20 dB", "10 dB"}
    assert len(parallel) == 3 * 8
    assert not (tmp_path / "parallel" / "work").exists()
    auc = json.loads((tmp_path / "parallel" / "report.json").read_text())["metrics"]["auc"]["value"]
    assert auc > 0.9

    arguments = (eight_speakers, tmp_path / "model", SMALL_MODEL, "--cv")
    for option in ("--epochs=1", "--set=validation_fraction=0.5"):
        assert "with other options" in run_fit(*arguments, tmp_path / "parallel", option, succeeds=False)
    assert "without --only-fold" in run_fit(*arguments, tmp_path / "dask", succeeds=False)
    run_fit(*arguments, tmp_path / "parallel")
    training = load_model(tmp_path / "model").card.training
    assert training.results["auc"] == auc
    assert (
        training.command == f"edgevox-train fit {SMALL_MODEL.replace('=', ' ')} --corpus corpus.csv --seed 0"
    )


def test_example_recipe_runs_from_cv_to_screen(eight_speakers, tmp_path, monkeypatch):
    assert len((ROOT / "examples/custom_recipe.py").read_text().splitlines()) < 40
    monkeypatch.chdir(ROOT)
    (config := tmp_path / "quick.toml").write_text("augmentations = []\n[optimizer]\nepochs = 99\n")
    options = ["--model=examples.custom_recipe:SmallCnn", "--config", config, "--jobs=1"]
    options += ["--set", "optimizer.epochs=12", "--set", "optimizer.learning_rate=1e-3"]
    run_trainer("cv", *options, "--folds=2", "--corpus", eight_speakers, "--out", tmp_path / "report")
    run_fit(eight_speakers, tmp_path / "my-model", *options, "--cv", tmp_path / "report")

    paths = [write_vowel(tmp_path / f"{hoarse}.wav", hoarse, seed=77, duration_s=2) for hoarse in (0, 1)]
    output = subprocess.check_output([EDGEVOX, "screen", "--json", "--model", tmp_path / "my-model", *paths])
    healthy, hoarse = map(json.loads, output.splitlines())
    assert healthy["model"].startswith("my-model@")
    assert healthy["probability"] < 0.5 < hoarse["probability"]
    training = load_model(tmp_path / "my-model").card.training
    assert training.recipe == "small-cnn"
    assert (
        training.config["optimizer"].items()
        >= {"epochs": 12, "learning_rate": 1e-3, "batch_size": 16}.items()
    )
    assert "--set=optimizer.epochs=12" in training.command
    assert list(training.data_sha256) == ["corpus.csv"]
    metrics = map(json.loads, (tmp_path / "my-model" / "metrics.jsonl").read_text().splitlines())
    assert [row["epoch"] for row in metrics] == list(range(1, 13))
    error = run_fit(eight_speakers, tmp_path / "tuned", "--init", tmp_path / "my-model", succeeds=False)
    assert "add --model package.module:Class" in error


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("model", "flags"), [("mel-cnn", ["--as-published"]), ("cdbn-cnn", []), ("cdbn-cnn", ["--no-pretrain"])]
)
def test_paper_recipe_produces_a_model(model, flags, device, eight_speakers, tmp_path):
    output = run_fit(
        eight_speakers, tmp_path / "model", "--model", model, "--epochs=1", "--device", device, *flags
    )
    card = load_model(tmp_path / "model").card
    assert (card.recipe, card.normalisation.removes_level) == (model, "--as-published" not in flags)
    child = load_recipe(Settings(model, (), init=str(tmp_path / "model")))
    assert child.config.removes_level == card.normalisation.removes_level
    assert ("crbm-2, epoch 1 of 1" in output) == (not flags)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_init_fine_tunes_and_recalibrates_a_shipped_model(eight_speakers, tmp_path):
    output = run_fit(eight_speakers, tmp_path / "tuned", "--init=cdbn-cnn", "--epochs=2", "--folds=2")
    shipped, tuned = load_model("cdbn-cnn"), load_model(tmp_path / "tuned")
    before, after = CdbnCnn(), CdbnCnn()
    load_weights(shipped, before)
    load_weights(tuned, after)
    assert 0 < (before.layers[6].weight - after.layers[6].weight).abs().max() < 2.1 * 3e-4  # two Adam steps
    assert tuned.card.normalisation == shipped.card.normalisation
    assert tuned.card.calibration != shipped.card.calibration
    assert tuned.label.startswith("tuned@")
    comparison = json.loads((tmp_path / "tuned.report" / "report.json").read_text())["comparison"]
    assert (comparison["rival"], comparison["by_snr"]["clean"]["pairs"]) == (shipped.label, 8)
    assert f"no better than {shipped.label}" in output
    assert tuned.card.training.results["speakers"] == 8
    assert set(shipped.card.training.heard) < set(tuned.card.training.heard)
    assert set(shipped.card.training.corpora) < set(tuned.card.training.corpora)
    assert len(find_training_speakers(tuned.card, load_manifest([eight_speakers]).recordings)) == 8

    error = run_fit(eight_speakers, tmp_path / "again", "--init", tuned.directory, succeeds=False)
    assert "too few to calibrate and test on" in error


def test_run_resumes_only_with_the_same_configuration_and_data(tmp_path):
    table = write_table_corpus(tmp_path / "corpus", speaker_count=6, duration_s=0.8)

    def is_resumed(*options):
        options = (SMALL_MODEL, "--epochs=2", "--work", tmp_path / "work", *options)
        return "resuming after" in run_fit(table, tmp_path / "out", *options)

    assert not is_resumed()
    first = load_model(tmp_path / "out")
    assert is_resumed()
    assert load_model(tmp_path / "out").digest == first.digest
    assert not is_resumed("--seed=1")
    assert not is_resumed("--set=optimizer.learning_rate=0.01")
    table.write_text(table.read_text().replace(",healthy,", ",pathological,", 1))
    assert not is_resumed()
    assert load_model(tmp_path / "out").card.training.data_sha256 != first.card.training.data_sha256
    write_table_corpus(tmp_path / "corpus", speaker_count=6, duration_s=0.8, seed=1)
    assert not is_resumed()


def test_workspace_changes_with_the_source_code(tmp_path, monkeypatch):
    source = tmp_path / "package" / "__init__.py"
    source.parent.mkdir()
    monkeypatch.setattr(run.edgevox_trainer, "__file__", str(source))
    directories = []
    for code in ("RATE = 1", "RATE = 1", "RATE = 2"):
        source.write_text(code)
        with run.open_workspace(tmp_path, "key", keep=True) as directory:
            directories.append(directory)
    assert directories[0] == directories[1] != directories[2]


def test_cuda_is_rejected_without_a_gpu(eight_speakers, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "--device cpu" in run_fit(eight_speakers, tmp_path, "--device=cuda", succeeds=False)


def test_help_does_not_import_torch():
    script = (
        "import sys; from edgevox_trainer.cli.main import main;"
        "main(['--help'], standalone_mode=False); sys.exit('torch' in sys.modules)"
    )
    assert b"fit" in subprocess.check_output([sys.executable, "-c", script])


def test_reordered_recordings_do_not_resume_from_a_positional_checkpoint(tmp_path):
    table = write_table_corpus(tmp_path / "corpus", speaker_count=6, duration_s=0.8)
    options = (SMALL_MODEL, "--epochs=1", "--work", tmp_path / "work")
    run_fit(table, tmp_path / "out", *options)
    header, *rows = table.read_text().splitlines()
    table.write_text("\n".join([header, *reversed(rows)]))
    assert "resuming after" not in run_fit(table, tmp_path / "out", *options)


def test_custom_recipe_in_the_working_directory_runs_on_a_cluster_and_keys_its_checkpoints(
    eight_speakers, tmp_path, monkeypatch
):
    (tmp_path / "my_names.py").write_text("NAME = 'first'\n")
    (tmp_path / "my_recipe.py").write_text(
        "import my_names\nfrom tests.trainer.workflows.small import SmallRecipe\n"
        "class MyRecipe(SmallRecipe):\n    name = my_names.NAME\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(ROOT), *(entry for entry in sys.path if entry not in ("", "."))])
    options = ("--model=my_recipe:MyRecipe", "--epochs=1", "--folds=2", "--only-fold=1", "--work=work")
    options += ("--corpus", eight_speakers, "--out=report")
    run_trainer("cv", *options, "--cluster=local", "--jobs=1")
    assert "resuming after" in run_trainer("cv", *options, "--jobs=1")
    (tmp_path / "my_names.py").write_text("NAME = 'second'\n")
    assert "resuming after" not in run_trainer("cv", *options, "--jobs=1")


def test_cv_report_of_another_table_with_the_same_name_is_rejected(eight_speakers, tmp_path):
    options = (SMALL_MODEL, "--epochs=1", "--jobs=1")
    run_trainer("cv", *options, "--folds=2", "--corpus", eight_speakers, "--out", tmp_path / "report")
    other = write_table_corpus(tmp_path / "other", speaker_count=6, duration_s=0.8, seed=1)
    error = run_fit(other, tmp_path / "model", *options, "--cv", tmp_path / "report", succeeds=False)
    assert "other data (corpus.csv)" in error


def test_checkpoints_and_loss_logs_are_private(eight_speakers, tmp_path):
    run_fit(eight_speakers, tmp_path / "model", SMALL_MODEL, "--epochs=1", "--work", tmp_path / "work")
    paths = [*tmp_path.rglob("*.pt"), *tmp_path.rglob("*metrics.jsonl")]
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o600] * 3
