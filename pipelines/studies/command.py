"""`ratelaw study`, a study as a script, and their options. Nothing numerical is imported until one runs."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from dynamics.errors import InputError, suggest_name
from dynamics.runtime.progress import Progress, skip_progress
from pipelines.program import main
from pipelines.text.terminal import print_message, show_progress_bars

if TYPE_CHECKING:
    import discover.network
    import pinn
    from pipelines.studies.report import Report

AnyRecipe = TypeVar("AnyRecipe", "pinn.Recipe", "discover.network.Recipe")

STUDIES = {
    "chain-reaction": "Two rate constants from 11 rows",
    "brusselator": "Two parameters of a chemical oscillator",
    "biomass": "Three transfer rates from 11 rows",
    "lotka-volterra": "Four parameters in two equations",
    "sir-italy": "Transmission and removal rates of COVID-19 in Italy, 2020",
    "glycolysis": "The seven equations of the glycolytic oscillator",
    "multistep-schemes": "Error by scheme, number of steps, time step and noise",
    "training-methods": "Accuracy against time for each way to train a PINN",
}
_STUDIES_WITHOUT_RECIPE = ("multistep-schemes", "training-methods")


@dataclass(frozen=True)
class Options:
    recipe: str = "default"  # "paper" also trains as published
    epochs: int | None = None  # the maximum for any training by Adam
    data: str | None = None
    search: str = "auto"
    seed: int = 0
    progress: Progress = skip_progress

    @property
    def job_arguments(self) -> dict[str, Any]:
        """The keyword arguments for `pipelines.calibrate` and `pipelines.identify`."""
        return {"search": self.search, "seed": self.seed, "progress": self.progress}

    def truncate_epochs(self, recipe: AnyRecipe) -> AnyRecipe:
        return replace(recipe, epochs=min(recipe.epochs, self.epochs or recipe.epochs))


@click.command(short_help="Rerun a study from the papers, or list them.")
@click.argument("name", required=False)
@click.option("--out", metavar="DIR", help="Directory for report.html and study.json.")
@click.option(
    "--recipe",
    type=click.Choice(["default", "paper"], case_sensitive=False),
    default="default",
    help="paper also trains by Adam at the published sizes, which takes minutes.",
)
@click.option(
    "--epochs", type=click.IntRange(1, 10**8), metavar="N", help="Stop every training by Adam after N epochs."
)
@click.option("--data", metavar="FILE", help="For sir-italy: the Civil Protection or the Johns Hopkins table.")
@click.option("--search", type=click.Choice(["auto", "builtin", "pysr"], case_sensitive=False), default="auto")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), metavar="N", default=0, help="Seed of all random choices.")
def study(name: str | None, out: str | None, **settings: Any) -> None:
    """Rerun the study called NAME, and write a report with its figures beside the published ones."""
    if name is None:
        print_message("\n".join(f"{label:<20}{description}" for label, description in STUDIES.items()))
        print_message("\nRun one with: ratelaw study NAME --out DIR")
        return
    name = name.lower().replace("_", "-")
    if name not in STUDIES:
        raise InputError(f"There is no study {name!r}.{suggest_name(name, STUDIES)} `ratelaw study` lists them.")
    _run_study(import_module(f"pipelines.studies.{name.replace('-', '_')}").run, name, out, **settings)


def run_script(run: Callable[[Options], Report]) -> None:
    """Run a study's file, or a copy of one, with the options and the messages of `ratelaw study`."""
    name = Path(sys.argv[0]).stem.replace("_", "-")
    main.add_command(click.Command(name, callback=partial(_run_study, run, name), params=study.params[1:]))
    main([name, *sys.argv[1:]], prog_name="ratelaw study")


script = run_script  # imported by users' copies of the study scripts of version 0.3.0


def _check_options(name: str, options: Options) -> None:
    if options.data and name != "sir-italy":
        raise InputError(f"{name} makes its own data. For a table of yours, use `ratelaw fit` or `ratelaw discover`.")
    if options.recipe == "paper" and name in _STUDIES_WITHOUT_RECIPE:
        raise InputError(f"{name} has no published recipe. Leave out --recipe.")
    if options.epochs and options.recipe != "paper" and name != "training-methods":
        raise InputError("--epochs shortens --recipe paper; the default training has no epochs.")


def _run_study(run: Callable[[Options], Report], name: str, out: str | None, **settings: Any) -> None:
    from dynamics.results.record import get_file_name
    from pipelines.jobs.job import Job, get_package_versions
    from pipelines.studies.report import REPORT_FILE, check_output_directory, save_report

    if name in STUDIES:  # a user's copy of a script accepts every option
        _check_options(name, Options(**settings))
    if out is None:
        raise InputError("Say where the report should go, with --out DIR.")
    check_output_directory(Path(out))
    Job(settings["search"], settings["seed"], budget=None)  # raises if the search is not installed
    with show_progress_bars() as progress:
        report = run(Options(**settings, progress=progress))
        recorded_settings = {"study": name, **settings, "data": settings["data"] and get_file_name(settings["data"])}
        save_report(report, Path(out), recorded_settings, get_package_versions())
    lines = [report.title, *(f"- {finding}" for finding in report.findings), f"Report: {Path(out) / REPORT_FILE}"]
    print_message("\n".join(lines))
