"""The `edgevox-train` command line.

Workflows are imported inside the commands, so that `--help` and `engines` work without torch.
"""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from edgevox.cli.group import LazyGroup
from edgevox.cli.options import operating_point_option
from edgevox.core import __version__
from edgevox.inference.model import load_model
from edgevox.schemas.settings import DEFAULT_MODEL, Precision
from edgevox_trainer.configs import parse_overrides
from edgevox_trainer.recipes.settings import RECIPES, Settings

# Each training step allocates its large tensors anew, and huge pages avoid most of the page faults. PyTorch
# reads this at its first allocation.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

COMPARISON_FOLDS = 3  # for `fit --init`; the comparison then costs about twice as much as the fit
DEFAULT_SCENES = 40_000  # as for the shipped networks
DIRECTORY = click.Path(file_okay=False, path_type=Path)
EXISTING_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)

Command = TypeVar("Command", bound=Callable[..., None])


class TrainerGroup(LazyGroup):
    """A plain install has this program, but not the libraries that training needs."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ModuleNotFoundError as error:
            raise click.ClickException(
                f"This command needs {error.name}: in a clone of edgevox, run `pip install '.[train]'`."
            ) from error


@click.group(
    cls=TrainerGroup,
    modules=dict.fromkeys(("cv", "fit", "evaluate", "adapt", "engines", "gate", "speaker"), __name__),
)
@click.version_option(__version__, prog_name="edgevox-train")
def main() -> None:
    """Train, evaluate, adapt and compile the models that edgevox runs."""
    logging.basicConfig(format="%(levelname)s %(message)s")
    for package in ("edgevox", "edgevox_trainer"):
        logging.getLogger(package).setLevel(logging.INFO)


def combine_options(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def add_options(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add_options


corpus_option = click.option(
    "--corpus",
    type=click.Path(path_type=Path),
    multiple=True,
    required=True,
    help="A public corpus's directory, or a table with path, subject and label. Repeatable.",
)
vowel_model_option = click.option(
    "--vowel-model",
    "vowel_models",
    metavar="NAME|DIR",
    multiple=True,
    help="For a speech model: the vowel model that it is fused with. Further ones score the speakers "
    f"that the first was trained on.  [default: {DEFAULT_MODEL}]",
)
jobs_option = click.option("--jobs", type=click.IntRange(min=1), help="Cores to use.  [default: all]")
training_options = combine_options(
    corpus_option,
    click.option("--noise", type=EXISTING_DIRECTORY, multiple=True, help="Recorded noise. Repeatable."),
    click.option("--speech", type=EXISTING_DIRECTORY, multiple=True, help="Speech, for babble. Repeatable."),
    click.option("--rooms", type=EXISTING_DIRECTORY, multiple=True, help="Impulse responses. Repeatable."),
    click.option(
        "--config", type=click.Path(path_type=Path), help="A TOML file that overrides the defaults."
    ),
    click.option(
        "--set", "assignments", metavar="KEY=VALUE", multiple=True, help="One override. Repeatable."
    ),
    click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True),
    click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True),
    jobs_option,
)
recipe_options = combine_options(
    click.option(
        "--model",
        metavar="RECIPE",
        help=f"{', '.join(RECIPES)}, or package.module:Class.  "
        f"[default: that of --init, else {DEFAULT_MODEL}]",
    ),
    training_options,
    vowel_model_option,
    click.option("--epochs", type=click.IntRange(min=1), help="Short for --set optimizer.epochs=N."),
    click.option("--init", metavar="NAME|DIR", help="Fine-tune this model and recalibrate it."),
    click.option("--as-published", is_flag=True, help="A paper's model without level removal."),
    click.option("--no-pretrain", is_flag=True, help="cdbn-cnn without pre-training."),
    click.option("--work", type=DIRECTORY, help="Put checkpoints here, and retain them after the run."),
    click.option(
        "--cluster", metavar="HOST:PORT|local", help="Run the folds on this Dask scheduler's workers."
    ),
)


def build_settings(
    model: str | None, init: str | None, config: Path | None, assignments: tuple[str, ...], **options: Any
) -> Settings:
    if model is None:
        model = DEFAULT_MODEL if init is None else load_model(init, None).card.recipe
        if model not in RECIPES:  # A card is data: it must not choose a module to import.
            raise click.UsageError(
                f"--init {init} has the custom recipe {model}: add --model package.module:Class."
            )
    return Settings(model=model, init=init, overrides=parse_overrides(config, assignments), **options)


def limit_cores(jobs: int | None) -> int:
    """Limits the threads of this process and its workers to `jobs`, if set. Returns the cores to use."""
    from joblib import cpu_count

    from edgevox_trainer.parallel import limit_threads

    if jobs:
        limit_threads(jobs)
        os.environ["LOKY_MAX_CPU_COUNT"] = str(jobs)  # joblib divides this among its workers' threads.
    return jobs or int(cpu_count(only_physical_cores=True))


@contextmanager
def use_workers(jobs: int | None, cluster: str | None, fold_count: int) -> Iterator[int]:
    """Connects to `cluster`, if any, and yields the number of processes."""
    from edgevox_trainer.workflows.cross_validation import LOCAL_CLUSTER, use_dask_backend

    jobs = limit_cores(jobs) if jobs or cluster in (None, LOCAL_CLUSTER) else fold_count
    with use_dask_backend(cluster, min(jobs, fold_count)) if cluster else nullcontext():
        yield jobs


def print_report(report: dict[str, Any], directory: Path) -> None:
    from edgevox_trainer.report.summary import format_report_summary

    click.echo(f"{format_report_summary(report)}\nThe report is {directory / 'report.html'}")


@click.command()
@recipe_options
@click.option("--out", type=DIRECTORY, required=True, help="For the report and each fold's model.")
@click.option("--folds", type=click.IntRange(min=2), default=5, show_default=True)
@click.option(
    "--only-fold", type=click.IntRange(min=1), multiple=True, help="Run only this fold. Repeatable."
)
def cv(
    out: Path,
    folds: int,
    only_fold: tuple[int, ...],
    jobs: int | None,
    cluster: str | None,
    work: Path | None,
    **options: Any,
) -> None:
    """Cross-validate a recipe by speaker.

    After an interruption, the same command resumes from its checkpoints.
    """
    if max(only_fold, default=1) > folds:
        raise click.BadParameter(f"there are only {folds} folds.", param_hint="--only-fold")
    settings = build_settings(**options)

    from edgevox_trainer.workflows.cross_validation import cross_validate

    with use_workers(jobs, cluster, folds) as jobs:
        print_report(cross_validate(settings, out, folds, only=only_fold, jobs=jobs, work=work), out)


@click.command()
@recipe_options
@click.option("--out", type=DIRECTORY, required=True, help="The model directory. It names the model.")
@click.option(
    "--cv", type=EXISTING_DIRECTORY, help="The --out of `cv` with these options, for the card's results."
)
@click.option("--folds", type=click.IntRange(min=2), help="Run that cross-validation first, into OUT.report.")
def fit(
    out: Path,
    cv: Path | None,
    folds: int | None,
    jobs: int | None,
    cluster: str | None,
    work: Path | None,
    **options: Any,
) -> None:
    """Train a model on a whole corpus, and write its directory.

    With --init, it first cross-validates the new model against its parent, unless --cv provides that report.
    After an interruption, the same command resumes from its checkpoints.
    """
    settings = build_settings(**options)
    if cv and folds:
        raise click.UsageError("--cv and --folds both provide the card's results: omit one.")
    if settings.init and not cv:
        folds = folds or COMPARISON_FOLDS
    if cluster and not folds:
        raise click.UsageError(
            "--cluster runs only the folds of a cross-validation: add --folds, or omit it."
        )

    from edgevox_trainer.workflows.fitting import fit_model, get_report_directory, read_cv_report

    report = read_cv_report(cv, settings) if cv else None
    with use_workers(jobs, cluster, folds or 1) as jobs:
        model, report = fit_model(settings, out, report=report, fold_count=folds, jobs=jobs, work=work)
    click.echo(
        f"Wrote {model.label} to {out}. It gives verdicts from {model.card.gates.min_snr_db:g} dB SNR up."
    )
    if not model.card.speech:
        click.echo(f"To fuse it with connected speech, fit a speech model with --vowel-model {out}.")
    if report:
        print_report(report, cv or get_report_directory(out))


@click.command()
@click.option(
    "--model",
    "names",
    metavar="NAME|DIR",
    multiple=True,
    default=[DEFAULT_MODEL],
    show_default=True,
    help="Pass it twice for a paired comparison.",
)
@corpus_option
@vowel_model_option
@click.option("--out", type=DIRECTORY, required=True, help="For the report.")
@operating_point_option
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Of the added noise.")
@click.option("--skip-heard", is_flag=True, help="Exclude a model's training speakers instead of failing.")
@jobs_option
def evaluate(
    names: tuple[str, ...], corpus: tuple[Path, ...], out: Path, jobs: int | None, **options: Any
) -> None:
    """Evaluate an existing model on a labelled corpus of new speakers.

    A speech model is evaluated on whole visits, together with the vowels.
    """
    if len(names) > 2:
        raise click.BadParameter("give one model, or two to compare.", param_hint="--model")

    from edgevox_trainer.workflows.evaluation import evaluate_models

    print_report(evaluate_models(names, corpus, out, jobs=limit_cores(jobs), **options), out)


@click.command()
@click.option(
    "--model", metavar="NAME|DIR", default=DEFAULT_MODEL, show_default=True, help="The model to adapt."
)
@corpus_option
@click.option("--out", type=DIRECTORY, required=True, help="The model directory. It names the model.")
def adapt(model: str, corpus: tuple[Path, ...], out: Path) -> None:
    """Adapt a vowel or speech model to your room and microphone, from healthy volunteers.

    Rows labelled pathological are not fitted: they show the effect on patients.
    """
    from edgevox_trainer.report.group_metrics import estimate_verdict_rates
    from edgevox_trainer.report.summary import format_verdict_rate_table
    from edgevox_trainer.workflows.adaptation import adapt_model

    result = adapt_model(model, corpus, out)
    rates = {
        f"before: {result.parent.card.name}": estimate_verdict_rates(result.before),
        f"after: {result.model.card.name}": estimate_verdict_rates(result.after),
    }
    click.echo(
        f"Wrote {result.model.label} to {out}. {len(result.volunteers)} volunteers shifted its log-odds by "
        f"{result.shift:+.2f}.\nAt `balanced`, with each volunteer scored by a model adapted to the others:\n"
    )
    click.echo(f"{format_verdict_rate_table(rates)}\n\nNot checked:")
    for caution in result.generate_cautions():
        click.echo(f"- {caution}")


@click.command()
@click.option(
    "--model", metavar="NAME|DIR", default=DEFAULT_MODEL, show_default=True, help="The model to compile."
)
@click.option(
    "--out",
    type=DIRECTORY,
    metavar="DIR",
    help="The daemon's `engine_dir`.  [default: the daemon's, ~/.cache/edgevox/engines]",
)
@click.option(
    "--precision",
    type=click.Choice(get_args(Precision), case_sensitive=False),
    default="fp32",
    show_default=True,
    help="Of the classifier and the occlusion map. The front end is always fp32.",
)
def engines(model: str, out: Path | None, precision: Precision) -> None:
    """Compile a model's graphs into TensorRT engines, and print their paths.

    Existing engines are retained. Standard TensorRT compiles for this machine's GPU; TensorRT-RTX needs
    none. The daemon checks each engine against the model's known answer whenever it loads it.
    """
    from edgevox.inference.tensorrt.engine_cache import EngineCache

    loaded = load_model(model, None)
    cache = EngineCache(loaded, precision, out, occlusion=loaded.card.occlusion is not None)
    cache.build_engines(cache.list_missing_graphs())
    for path in cache.get_engine_paths().values():
        click.echo(path)


@click.command()
@training_options
@click.option(
    "--sounds",
    type=EXISTING_DIRECTORY,
    multiple=True,
    help="A subdirectory per speaker, with files named aah, ay, ee, oh, oo, mm, counting, breathing or "
    "cough. Repeatable.",
)
@click.option(
    "--credit", "credits", multiple=True, help="A data credit to store in the networks. Repeatable."
)
@click.option(
    "--scenes", type=click.IntRange(min=100), default=DEFAULT_SCENES, show_default=True, help="To train on."
)
@click.option("--out", type=DIRECTORY, required=True, help="For the networks.")
def gate(config: Path | None, assignments: tuple[str, ...], jobs: int | None, **options: Any) -> None:
    """Train the vowel detector and the sound classifier.

    After an interruption, the same command resumes from its checkpoints.
    """
    from edgevox_trainer.workflows.gate import GateRun

    GateRun(overrides=parse_overrides(config, assignments), jobs=limit_cores(jobs), **options).train()


@click.command()
@corpus_option
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), required=True, help="An .npz file.")
def speaker(corpus: tuple[Path, ...], out: Path) -> None:
    """Fit the check that a visit's vowels and speech come from one speaker."""
    from edgevox_trainer.corpora.manifest import load_manifest
    from edgevox_trainer.workflows.speaker_check import extract_pairs, fit_speaker_check, save_speaker_check

    save_speaker_check(fit_speaker_check(extract_pairs(load_manifest(corpus, speech=True).recordings)), out)
