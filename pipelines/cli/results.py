"""The commands that read a saved result."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

import pipelines
from dynamics.errors import InputError
from pipelines.text.terminal import print_message

_directory_argument = click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))
_run_option = click.option(
    "--run", metavar="NAME", help="Take this run's start, constants and inputs.  [default: the first]"
)
_out_option = click.option(
    "--out", metavar="FILE", type=click.Path(path_type=Path), help="Write here.  [default: print]"
)


@click.command(short_help="Forecast with bands, or run from another start.")
@_directory_argument
@click.option("--until", metavar="TIME", help="The last time or date; +N is N past the data.  [default: their end]")
@click.option("--since", metavar="TIME", help="The first time or date.  [default: the run's start]")
@click.option("--step", type=float, help="Time between rows.  [default: chosen]")
@click.option("--start", metavar="STATE=VALUE", multiple=True, help="Another value at the first time. Repeatable.")
@click.option(
    "--set",
    "parameters",
    metavar="NAME=VALUE",
    multiple=True,
    help="A parameter or input, as a number or a formula in t. Repeatable.",
)
@click.option("--inputs", metavar="TABLE", help="Other values of the measured inputs, from the table's first row on.")
@click.option("--columns", metavar="t,u", help="The table of --inputs has no header, and these are the names.")
@click.option("--where", metavar="COLUMN=VALUE", multiple=True, help="Use only these rows of --inputs. Repeatable.")
@click.option(
    "--dose",
    metavar="STATE=AMOUNT@TIME",
    multiple=True,
    help="A bolus, times the model's factor, in place of the model's doses and infusions. Repeatable.",
)
@click.option("--paths", metavar="N", type=int, help="Sample paths to give, under random forcing.  [default: 5]")
@click.option("--seed", type=int, default=0, show_default=True, help="Seed of the sample paths.")
@_run_option
@_out_option
@click.option("--plot", metavar="FILE", type=click.Path(path_type=Path), help="Also draw it, as .png, .svg or .pdf.")
def simulate(directory: Path, out: Path | None, plot: Path | None, **options: Any) -> None:
    """Integrate the result saved in DIR, and give a CSV table of its states with 95% bands.

    Up to the first time the run goes as it was fitted, and from there with the changes that you give.
    """
    options |= {name: dict(map(_parse_assignment, options[name])) for name in ("start", "parameters")}
    doses = [_parse_dose(text) for text in options.pop("dose")]
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"Cannot draw {plot}. End its name with .png, .svg or .pdf.")
    for path in filter(None, (out, plot)):
        _check_output_path(path, directory, options["inputs"])
    result = pipelines.load(directory)
    simulation = result.simulate(doses=doses or None, **options)

    from pipelines.text.frames import encode_csv

    _write_output(encode_csv(simulation.to_frame()), out)
    if plot:
        from pipelines.report.forecast import render_forecast

        _write_output([render_forecast(result, simulation, plot.suffix[1:].lower())], plot)
    for note in simulation.notes:
        print_message(f"Note: {note}", err=True)


@click.command(short_help="Write an answer as LaTeX, Python, SBML, SymPy or torch.")
@_directory_argument
@click.option("--to", required=True, type=click.Choice(["latex", "python", "sbml", "sympy", "torch"], False))
@_run_option
@_out_option
def export(directory: Path, to: str, run: str | None, out: Path | None) -> None:
    """Write the answer saved in DIR as a file that needs no ratelaw."""
    if out:
        _check_output_path(out, directory)
    _write_output([pipelines.load(directory).export(to, run).encode()], out)


@click.command(short_help="Rank fits of the same data.")
@click.argument("directories", metavar="DIR DIR...", nargs=-1, required=True, type=click.Path())
def compare(directories: tuple[str, ...]) -> None:
    """Rank saved fits of the same data by AIC, with Akaike weights."""
    print_message(str(pipelines.compare(*directories)))


def _parse_assignment(text: str) -> tuple[str, str]:
    """Split NAME=VALUE."""
    name, _, value = text.rpartition("=")
    if not name.strip() or not value.strip():
        raise InputError(f"Cannot read {text!r}. Write a name and its value, like x=1.5.")
    return name.strip(), value.strip()


def _parse_dose(text: str) -> tuple[str, str, str]:
    """Return the state, time and amount of STATE=AMOUNT@TIME."""
    assignment, separator, time = text.rpartition("@")
    if not separator:
        raise InputError(f"Cannot read the dose {text!r}. Write a state, an amount and a time, like G=100@12.")
    state, amount = _parse_assignment(assignment)
    return state, time.strip(), amount


def _check_output_path(path: Path, directory: Path, inputs_path: str | None = None) -> None:
    """Raise InputError if `path` is not writable, or is a file of the result in `directory`, or is `inputs_path`."""
    from pipelines.storage.files import OUTPUT_FILES, check_writable

    if path.is_dir():
        raise InputError(f"{path} is a directory. Name a file to write.")
    sources = [directory, *(directory / name for name in OUTPUT_FILES)]
    if inputs_path:
        sources.append(Path(inputs_path))
    check_writable(path.parent, [path.name], sources)


def _write_output(chunks: Iterable[bytes], out: Path | None) -> None:
    """Write `chunks` to the file `out`, or to standard output if that is None."""
    from pipelines.storage.files import write_files_atomically

    if out is None:
        sys.stdout.buffer.writelines(chunks)
        sys.stdout.buffer.flush()
    else:
        write_files_atomically(out.parent, {out.name: chunks})
        print_message(f"Wrote {out}", err=True)
