import pytest

from edgevox.core.errors import EdgevoxError
from edgevox_trainer.configs import CONFIG_DIRECTORY, parse_overrides
from edgevox_trainer.recipes.base import load_recipe
from edgevox_trainer.recipes.settings import RECIPES, Settings


def resolve_config(model, path=None, assignments=(), **settings):
    return load_recipe(Settings(model, (), overrides=parse_overrides(path, assignments), **settings)).config


@pytest.mark.parametrize("model", RECIPES)
@pytest.mark.parametrize("fine_tuning", [False, True])
def test_copy_of_a_shipped_file_changes_nothing(model, fine_tuning):
    init = model if fine_tuning else None
    assert resolve_config(model, CONFIG_DIRECTORY / f"{model}.toml", init=init) == resolve_config(
        model, init=init
    )


def test_precedence_is_defaults_then_file_then_set_then_flags(tmp_path):
    (path := tmp_path / "a.toml").write_text(
        "[optimizer]\r\nepochs = 1\r\nbatch_size = 1\r\nweight_decay = 0.5", "utf-8-sig"
    )
    assignments = ["optimizer.epochs=2", "optimizer.batch_size = 2", "optimizer.schedule=step"]
    optimizer = resolve_config("kiosk", path, assignments, epochs=3).optimizer
    assert (optimizer.learning_rate, optimizer.weight_decay, optimizer.batch_size) == (3e-3, 0.5, 2)
    assert (optimizer.epochs, optimizer.schedule) == (3, "step")


def test_fine_tuning_values_apply_with_init_unless_overridden():
    assert resolve_config("kiosk", init="kiosk").optimizer.learning_rate == 5e-4
    assert (
        resolve_config("kiosk", None, ["optimizer.learning_rate=0.1"], init="kiosk").optimizer.learning_rate
        == 0.1
    )


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("optimizer.epochs", "not KEY=VALUE"),
        ("optimizer.epochs=0", "optimizer.epochs = 0: Input should be greater than 0"),
        ("optimizer.learning_rate=nan", "optimizer.learning_rate = nan"),
        ("optimizer.learning_rate=0,01", "optimizer.learning_rate = '0,01'"),
        ("optimizer.epochs.first=1", "optimizer.epochs = "),
        ("learning_rate=0.1", "Unknown configuration key learning_rate: .*optimizer.learning_rate"),
        ("calibration.balanced=12", "calibration.balanced = 12: Input should be less than or equal to 1"),
        ("calibration.balance=0.1", "Unknown configuration key calibration.balance"),
    ],
)
def test_invalid_override_names_the_key(assignment, message):
    with pytest.raises(EdgevoxError, match=message):
        resolve_config("kiosk", None, [assignment])
