"""Input that cannot give a meaningful result is rejected before training, with the cause."""

import shutil

import numpy as np
import pytest
import soundfile
from distributed import LocalCluster

from edgevox.core.errors import EdgevoxError
from edgevox.inference.model import load_model
from edgevox_trainer.workflows.run import open_workspace
from tests.support.corpus import write_table_corpus
from tests.trainer.workflows.small import run_trainer


@pytest.fixture
def table(tmp_path):
    return write_table_corpus(tmp_path, speaker_count=8, duration_s=0.6)


def get_error(table, *options, command="cv"):
    options = ("--model=mel-cnn", "--corpus", table, "--out", table.parent / "out", *options)
    output = run_trainer(command, *options, succeeds=False)
    assert "epoch 1" not in output
    return output


@pytest.mark.parametrize("command", ["cv", "fit"])
def test_one_class(table, command):
    table.write_text(table.read_text().replace("pathological", "healthy"))
    assert "only one class" in get_error(table, command=command)


def test_too_few_speakers_for_the_folds(table):
    assert "too few speakers for 5 folds" in get_error(table)


def test_missing_audio(table):
    (table.parent / "audio" / "s3-0.wav").unlink()
    assert "s3-0.wav" in get_error(table, "--folds=2")


def test_too_few_speakers_with_a_vowel(table):
    for speaker in (1, 3):
        click = 0.1 * np.random.default_rng(speaker).standard_normal(800)
        soundfile.write(table.parent / "audio" / f"s{speaker}-0.wav", click, 16_000)
    assert "2 recordings contain no vowel" in get_error(table, "--folds=2")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--no-pretrain"], "--no-pretrain does not apply to mel-cnn"),
        (["--init=cdbn-cnn"], "names a cdbn-cnn model"),
        (["--init=mel-cnn", "--as-published"], "--as-published applies only to a new model"),
        (["--init=mel-cnn", "--set=removes_level=false"], "mel-cnn has removes_level=true"),
        (["--vowel-model=kiosk"], "--vowel-model does not apply to mel-cnn"),
        (["--model=speech", "--epochs=2"], "--epochs does not apply to speech"),
        (["--model=speech"], "contains no connected speech"),
        (["--only-fold=6"], "only 5 folds"),
        (["--model=kioks"], "pass one of kiosk, speech"),
        (["--model=no_such_module:Recipe"], "No module named 'no_such_module'"),
        (["--model=pathlib:Path"], "is not a recipe"),
        (["--set=optimizer.epoch=3"], "Unknown configuration key optimizer.epoch:"),
        (["--config=missing.toml"], "missing.toml"),
    ],
)
def test_invalid_options(table, options, cause):
    assert cause in get_error(table, *options)


def test_output_directory_with_other_files(table):
    (table.parent / "out").mkdir()
    (table.parent / "out" / "thesis.txt").touch()
    assert str(table.parent / "out") in get_error(table, command="fit")
    assert [path.name for path in (table.parent / "out").iterdir()] == ["thesis.txt"]


@pytest.mark.parametrize(("workers", "threads", "cause"), [(1, 1, "at least 2"), (2, 2, "--nthreads 1")])
def test_cluster_without_a_process_per_fold(table, workers, threads, cause):
    ports = {
        "protocol": "tcp://",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(
        n_workers=workers, threads_per_worker=threads, processes=False, host="127.0.0.1", **ports
    ) as cluster:
        assert cause in get_error(table, "--cluster", cluster.scheduler_address)


def test_fine_tuned_model_with_a_shipped_name_or_its_parents_directory(table):
    options = ("fit", "--corpus", table, "--init=mel-cnn", "--out")
    assert "shipped model" in run_trainer(*options, table.parent / "kiosk", succeeds=False)
    parent = shutil.copytree(load_model("cdbn-cnn").directory, table.parent / "parent")
    assert str(parent) in run_trainer(*options, parent, "--init", parent, succeeds=False)


def test_second_run_in_the_same_workspace(tmp_path):
    second = open_workspace(tmp_path, "same", keep=False)
    with open_workspace(tmp_path, "same", keep=False), pytest.raises(EdgevoxError, match="Another run"):
        second.__enter__()
