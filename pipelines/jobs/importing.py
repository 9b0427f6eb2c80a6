"""Conversion of SBML or a PEtab problem to a model and a table, for `ratelaw import` and for `ratelaw fit`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomlkit

from dynamics.errors import InputError
from dynamics.files import is_petab
from dynamics.formats.petab_parameters import format_row_with_estimate
from dynamics.formats.petab_problem import RUN, TIME, Translation, translate_problem
from dynamics.models.definition import Model
from dynamics.models.file import load_model
from dynamics.models.problem import Problem
from dynamics.results.record import Record
from dynamics.table import Table, read_table
from dynamics.tables.columns import load_sheet
from dynamics.tables.options import ReadOptions
from pipelines.storage.files import check_writable, write_files_atomically
from pipelines.text.frames import encode_csv

MODEL_FILE = "model.toml"
TABLE_FILE = "data.csv"


@dataclass(frozen=True)
class ImportedFiles:
    model: Path
    table: Path  # has only a header row if the source is SBML
    notes: tuple[str, ...]


def import_model(file: str | os.PathLike[str], out: str | os.PathLike[str]) -> ImportedFiles:
    """Write an SBML file, or a PEtab problem's YAML file, as model.toml and data.csv. Neither may exist yet."""
    directory, path = Path(out), Path(file)
    check_writable(directory, (MODEL_FILE, TABLE_FILE))
    for name in (MODEL_FILE, TABLE_FILE):
        if os.path.lexists(directory / name):
            raise InputError(
                f"{directory / name} exists, and may hold your changes. Choose another --out, or remove it."
            )
    translation = translate_problem(path)
    model = load_model(translation.document, str(path))
    if len(translation.frame):
        Problem.from_table(model, read_petab_table(translation))  # validates the model against the table
    write_files_atomically(
        directory, {MODEL_FILE: _format_toml(translation.document).encode(), TABLE_FILE: encode_csv(translation.frame)}
    )
    return ImportedFiles(directory / MODEL_FILE, directory / TABLE_FILE, translation.notes)


def _format_toml(document: Mapping[str, Any]) -> str:
    """Return `document` as TOML, with each entry of a section on one line."""

    def make_inline(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        table = tomlkit.inline_table()
        table.update({key: make_inline(entry) for key, entry in value.items()})
        return table

    sections = {
        name: {key: make_inline(entry) for key, entry in entries.items()} if isinstance(entries, dict) else entries
        for name, entries in document.items()
    }
    return "".join(tomlkit.dumps({name: entries}) + "\n" for name, entries in sections.items()).rstrip() + "\n"


def load_petab_problem(file: Any) -> Translation:
    """Translate the PEtab problem whose YAML file is `file`."""
    if not is_petab(file):
        is_sbml = str(file).lower().endswith((".xml", ".sbml"))
        hint = " For SBML, first run: ratelaw import FILE --out DIR" if is_sbml else ""
        raise InputError(f"A fit needs a table and a model file, or else a PEtab problem's YAML file.{hint}")
    return translate_problem(Path(file))


def read_petab_table(translation: Translation, **reading: Any) -> Table:
    """Return the problem's measurements as a table. `reading` takes the options of `read_table` that filter rows."""
    for name in ("time", "run", "every", "columns"):
        if reading.pop(name, None):
            raise InputError(f"A PEtab problem says how its tables are read, so leave out --{name}.")
    if reading.get("since") is not None:
        raise InputError("--since would cut off the start of a PEtab problem's experiments. Remove those measurements.")
    sheet = load_sheet(translation.frame, ReadOptions(), str(translation.sources[0]))
    return read_table(sheet, time=TIME, run=RUN, min_time_count=1, requested_names=tuple(translation.frame), **reading)


def load_petab_model(translation: Translation, evaluate: bool) -> Model:
    """Return the problem's model. With `evaluate`, its guesses are the nominal values, even outside their bounds."""
    model = load_model(translation.document, str(translation.sources[0]))
    if not evaluate:
        return model
    parameters = {}
    for name, parameter in model.parameters.items():
        value = translation.nominal.get(model.get_user_name(name))
        is_log_scaled = parameter.in_logs if value is None or value > 0 else False
        parameters[name] = replace(parameter, guess=value, in_logs=is_log_scaled)
    return replace(model, parameters=parameters)


def with_parameter_table(record: Record, translation: Translation) -> Record:
    """Return `record` with the translation's notes and, after a usable fit, the PEtab table of estimates."""
    estimates = {name: parameter.value for name, parameter in record.parameters.items()}
    rows = [format_row_with_estimate(row, estimates.get(name)) for name, row in translation.parameter_rows.items()]
    is_fit = record.is_usable and record.status != "evaluated"
    return replace(record, notes=(*record.notes, *translation.notes), parameter_table=tuple(rows) if is_fit else ())
