"""The `ratelaw` command. Numerical libraries are imported inside the commands, so that --help is fast."""

from __future__ import annotations

import glob
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import pipelines
from dynamics.errors import InputError
from pipelines.cli import results
from pipelines.program import main
from pipelines.studies.command import study
from pipelines.text.terminal import print_message, show_progress_bars

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def _expand_file_patterns(_context: Any, _parameter: Any, patterns: tuple[str, ...]) -> tuple[str, ...]:
    """Expand patterns such as `*.csv`, which Windows shells do not. A pattern without a match is kept as it is."""
    paths = []
    for pattern in map(os.path.expanduser, patterns):
        matches = [] if os.path.exists(pattern) else sorted(glob.glob(pattern))
        paths += matches or [pattern]
    return tuple(paths)


_data_argument = click.argument("data", nargs=-1, required=True, type=click.Path(), callback=_expand_file_patterns)
_time_option = click.option("--time", metavar="COLUMN", help="The column of times or dates.  [default: found]")
_READING_OPTIONS = (
    click.option(
        "--run",
        metavar="COLUMN",
        multiple=True,
        help="A column that labels each experiment, or none. Repeatable.  [default: found]",
    ),
    click.option("--every", metavar="STEP", type=float, help="There is no time column, and rows are this far apart."),
    click.option("--columns", metavar="t,x,y", help="There is no header, and these are the names."),
    click.option(
        "--where", metavar="COLUMN=VALUE", multiple=True, help="Use only the rows with this value. Repeatable."
    ),
    click.option("--since", metavar="TIME", help="Use only the rows from this time or date on."),
    click.option("--until", metavar="TIME", help="Use only the rows up to this time or date."),
)
_holdout_option = click.option(
    "--holdout",
    metavar="20%|after=TIME|RUN",
    multiple=True,
    help="Keep the end of each run, or whole runs, from the job, and report the error on them. Repeatable.",
)
_scheduler_option = click.option("--scheduler", metavar="ADDRESS", help="Take the workers from this Dask cluster.")
_JOB_OPTIONS = (
    click.option("--out", metavar="DIR", required=True, help="Directory for result.json, curves.csv and report.html."),
    click.option(
        "--search",
        type=click.Choice(["auto", "builtin", "pysr"], case_sensitive=False),
        default="auto",
        show_default=True,
        help="What proposes formulas. auto adds PySR to the built-in search once PySR is set up.",
    ),
    click.option("--truth", metavar="MODEL.toml", help="Known formulas, used only afterwards, for a table of errors."),
    click.option("--budget", metavar="SECONDS", type=float, help="Stop after about this long, with the best so far."),
    click.option("--seed", type=int, default=0, show_default=True, help="Seed of all random choices."),
    click.option(
        "--jobs",
        metavar="N",
        type=click.IntRange(min=1),
        help="Worker processes for a fit's restarts or a discovery's equations [default: 1], "
        "or for a batch [default: one a core].",
    ),
)
_GRAMMAR_OPTIONS = (
    click.option("--families", metavar="A,B", help="Use only these kinds of factor, such as polynomial,hill."),
    click.option("--degree", type=click.IntRange(min=1), help="Highest degree of a monomial."),
    click.option("--term", "extra", metavar="FORMULA", multiple=True, help="A term of your own to try. Repeatable."),
)


def _combine_decorators(*decorators: Decorator) -> Decorator:
    def apply_decorators(command: Callable[..., None]) -> Callable[..., None]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


@main.command(short_help="Known equations: find their constants, curves and formulas.")
@click.argument("files", metavar="DATA... MODEL.toml | PROBLEM.yaml", nargs=-1, required=True, type=click.Path())
@_combine_decorators(_time_option, *_READING_OPTIONS)
@_combine_decorators(_holdout_option, *_JOB_OPTIONS, _scheduler_option)
@click.option("--starts", metavar="N", type=int, default=1, help="Try at least this many.  [default: as needed]")
@click.option(
    "--solver",
    type=click.Choice(["auto", "collocation", "shooting"]),
    default="auto",
    show_default=True,
    help="auto selects one, and tries the other if it fails.",
)
@click.option("--profile", is_flag=True, help="Profile the likelihood of every constant, not only of loose ones.")
@click.option("--evaluate", is_flag=True, help="Fit nothing: score the nominal values, or the model's guesses.")
def fit(files: tuple[str, ...], **options: Any) -> None:
    """Fit the equations of MODEL.toml to DATA, and find a formula for each parameter that varies in time.

    DATA is a text table or a workbook, or several with one experiment each. PROBLEM.yaml is a PEtab problem, which
    holds both.
    """
    if files[0].lower().endswith(".toml") or (len(files) == 1 and "by" in options):
        raise InputError("The table comes first and the model last: ratelaw fit DATA MODEL.toml --out DIR")
    data, model = (files[:-1], files[-1]) if len(files) > 1 else (files, None)
    _run_job("fit", _expand_file_patterns(None, None, data), model=model, **options)


@main.command(short_help="Unknown equations: find them.")
@_combine_decorators(_data_argument, _time_option, *_READING_OPTIONS, _holdout_option)
@click.option("--model", metavar="MODEL.toml", help="What is known of the equations, with the rest as unknown(...).")
@click.option("--state", "states", metavar="COLUMN", multiple=True, help="A state. Repeatable.  [default: all]")
@click.option("--input", "inputs", metavar="COLUMN", multiple=True, help="A column that drives the states. Repeatable.")
@click.option("--space", metavar="COLUMN", help="The column of positions: find partial differential equations.")
@click.option("--reactions", is_flag=True, help="The columns are concentrations: find a mechanism.")
@click.option("--with-time", is_flag=True, help="Let t appear in the equations from the start of the search.")
@_combine_decorators(*_GRAMMAR_OPTIONS, *_JOB_OPTIONS, _scheduler_option)
def discover(data: tuple[str, ...], states: tuple[str, ...], with_time: bool, **options: Any) -> None:
    """Find a differential equation for each column of DATA.

    DATA is a text table or a workbook, or several with one experiment each.
    """
    grammar = _extract_grammar(options, time="always" if with_time else "auto")
    _run_job("discover", data, states=states or None, grammar=grammar, **options)


@main.command(short_help="Any curve or table: find a formula for one column.")
@_data_argument
@click.option("--target", metavar="COLUMN", required=True, help="The column to explain.")
@click.option("--input", "inputs", metavar="COLUMN", multiple=True, help="An input. Repeatable.  [default: all]")
@click.option("--time", metavar="COLUMN", help="Use this column of times or dates as t, and no input unless named.")
@_combine_decorators(*_READING_OPTIONS, *_GRAMMAR_OPTIONS, *_JOB_OPTIONS)
def distil(data: tuple[str, ...], target: str, inputs: tuple[str, ...], **options: Any) -> None:
    """Find a formula for one column of DATA in terms of the others."""
    grammar = _extract_grammar(options)
    _run_job("distil", data, target=target, inputs=inputs or None, grammar=grammar, **options)


@main.command("import", short_help="Write SBML or a PEtab problem as a model file and a table.")
@click.argument("file", type=click.Path())
@click.option("--out", metavar="DIR", required=True, help="Directory for model.toml and data.csv.")
def import_(file: str, out: str) -> None:
    """Translate FILE, which is SBML or the YAML file of a PEtab problem, so that you can change the model."""
    imported = pipelines.import_model(file, out)
    for note in imported.notes:
        print_message(f"Note: {note}", err=True)
    print_message(f"Wrote {imported.model} and {imported.table}.")


main.add_command(results.simulate)
main.add_command(results.export)
main.add_command(results.compare)
main.add_command(study)


@main.group(short_help="One job for each group of a table, or for each file.")
def batch() -> None:
    """Run fit, discover or distil for each group of a table, or for each file, and write a summary and an index.

    A group that fails stops nothing. Run it again to redo only what is missing or has changed.
    """


_by_option = click.option(
    "--by", metavar="COLUMN", help="The column that labels the groups.  [default: a group a file]"
)
for _job_command in (fit, discover, distil):
    _help_text = (
        f"`ratelaw {_job_command.name}` for each group. DIR receives summary.csv, index.html and a directory per group."
    )
    _batch_command = _by_option(
        click.Command(_job_command.name, None, _job_command.callback, list(_job_command.params), _help_text)
    )
    batch.add_command(_scheduler_option(_batch_command) if _job_command is distil else _batch_command)


@main.command(short_help="List the examples, or copy one here.")
@click.argument("name", required=False)
def example(name: str | None) -> None:
    """List the examples, or copy the one called NAME into the current directory."""
    from pipelines.cli.examples import copy_example, load_examples

    if name is None:
        for example_name, entry in load_examples().items():
            print_message(f"{example_name:<16}{entry.about}")
        print_message("\nCopy one here with: ratelaw example NAME")
    else:
        entry = copy_example(name, Path())
        print_message(f"Copied {', '.join(entry.files)}. Now run:\n\n  {entry.command}")


@main.command("setup-pysr", short_help="Download what PySR needs, once.")
@click.option("--conda", is_flag=True, help="Build a conda-forge environment, which also works behind a firewall.")
def setup_pysr(conda: bool) -> None:
    """Download Julia and PySR's Julia packages. From then on, `--search auto` uses PySR too."""
    from discover.symbolic.pysr import install_pysr

    with show_progress_bars() as progress:
        outcome = install_pysr(conda, progress=progress)
    print_message(outcome)


def _extract_grammar(options: dict[str, Any], **grammar_fields: Any) -> Any:
    """Remove the grammar's entries from `options`, and return the Grammar built from them and `grammar_fields`."""
    from discover import Grammar

    if families := options.pop("families"):
        grammar_fields["families"] = tuple(families.lower().replace(",", " ").split())
    return Grammar(degree=options.pop("degree"), extra=options.pop("extra"), **grammar_fields)


def _run_job(job: str, data: tuple[str, ...], *, out: str, jobs: int | None, **options: Any) -> None:
    if "by" in options:
        return _run_batch(job, data, out=out, jobs=jobs, **options)
    if job == "distil" and len(data) > 1:
        raise InputError("distil takes one table. For a formula from each, use: ratelaw batch distil")
    from pipelines.jobs.batch_group import JOB_FUNCTIONS

    if jobs and job != "distil":
        options["jobs"] = jobs
    with show_progress_bars() as progress:
        result = JOB_FUNCTIONS[job](list(data) if len(data) > 1 else data[0], out=out, progress=progress, **options)

    from rich.console import Console

    from pipelines.storage.files import REPORT_FILE
    from pipelines.text.summary import print_summary

    print_summary(result, Console(width=None if sys.stdout.isatty() else 120))
    print_message(f"Report: {Path(out) / REPORT_FILE}")


def _run_batch(job: Any, data: tuple[str, ...], **options: Any) -> None:
    from pipelines.jobs.batching import INDEX_FILE, SUMMARY_FILE

    with show_progress_bars() as progress:
        batch_result = pipelines.batch(job, list(data), progress=progress, **options)
    for name, message in batch_result.failed.items():
        print_message(f"Failed: {name}: {message}", err=True)
    group_count = len(batch_result.groups)
    success_count = group_count - len(batch_result.failed)
    print_message(
        f"{success_count} of {group_count} groups have an answer; {len(batch_result.reused)} were done before."
    )
    print_message(f"Summary: {batch_result.folder / SUMMARY_FILE}\nIndex: {batch_result.folder / INDEX_FILE}")
    if batch_result.failed:
        raise click.exceptions.Exit(1)
