"""`ratelaw batch`: one job for each group of a table, or for each file."""

from __future__ import annotations

import hashlib
import inspect
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from dynamics.errors import InputError, add_error_prefix, suggest_name
from dynamics.models.definition import Model
from dynamics.models.file import load_model, read_toml
from dynamics.results.record import get_file_name
from dynamics.runtime.progress import Progress, skip_progress
from dynamics.runtime.workers import open_worker_pool
from dynamics.table import build_source_labels
from dynamics.tables.columns import load_sheet
from dynamics.tables.options import ReadOptions
from dynamics.tables.selection import split_table
from dynamics.tables.sheet import Sheet
from pipelines.jobs.batch_group import (
    GROUPS_DIRECTORY,
    JOB_FUNCTIONS,
    Group,
    get_group_directory,
    load_cached_group,
    run_group,
    save_group,
)
from pipelines.jobs.job import Job, get_package_versions
from pipelines.result import Result
from pipelines.storage.files import REPORT_FILE, check_writable, write_files_atomically
from pipelines.storage.saving import check_output_directory, load
from pipelines.text.frames import encode_csv

SUMMARY_FILE = "summary.csv"
INDEX_FILE = "index.html"
MAX_GROUPS = 10_000

_MARKER_FILE = ".ratelaw-batch"  # identifies a directory that a batch wrote


@dataclass(frozen=True, repr=False)
class Batch:
    """The outcome of a batch. `groups` are in the order of the data, and `reused` names those loaded from the cache."""

    folder: Path
    groups: dict[str, Group]
    reused: tuple[str, ...]

    @property
    def failed(self) -> dict[str, str]:
        return {name: group.message for name, group in self.groups.items() if group.status == "failed"}

    def load(self, name: str) -> Result:
        """Read the saved result of the group `name`."""
        if name not in self.groups or not self.groups[name].folder:
            reason = self.failed.get(name) or suggest_name(name, self.groups)
            raise InputError(f"There is no result for {name!r}. {reason}")
        return load(self.folder / self.groups[name].folder)

    def to_frame(self) -> pd.DataFrame:
        """Return the table of summary.csv."""
        groups = self.groups.values()
        leading = pd.DataFrame([{"group": group.name, "status": group.status} for group in groups])
        trailing = pd.DataFrame(
            [{"message": group.message, "folder": group.folder, "notes": group.notes} for group in groups]
        )
        values = pd.DataFrame([group.values for group in groups], leading.index)
        values = values.rename(columns={name: f"{name} (fitted)" for name in (*leading, *trailing)})
        return pd.concat([leading, values, trailing], axis=1)

    def __repr__(self) -> str:
        return repr(self.to_frame())

    def _repr_html_(self) -> str:
        return self.to_frame().to_html(max_rows=20)


def batch(
    job: Literal["fit", "discover", "distil"],
    data: Any,
    *,
    out: str | os.PathLike[str],
    by: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = skip_progress,
    **options: Any,
) -> Batch:
    """Run a job for each label in the column `by`, or for each table of a list, and save all in `out`.

    `options` are passed to the job, such as `model` or `target`. The groups run in `jobs` processes, by default one
    per core, or on the Dask cluster at `scheduler`. A failed group does not stop the others. A group whose data and
    options are unchanged since a previous batch in `out` is reused.
    """
    output_directory = Path(out)
    sources = list(data) if isinstance(data, list) else [data]
    options, reading, options_signature = _resolve_options(job, options)
    _check_batch_directory(output_directory, sources)
    sheets = _load_group_sheets(sources, by, reading)
    if by:
        options["where"] = None  # the filter was applied before the table was split
    groups: dict[str, Group] = {}
    tasks, reused_names = {}, []
    for name, sheet in sheets.items():
        if isinstance(sheet, InputError):
            groups[name] = Group(name, "failed", str(sheet))
            continue
        fingerprint = _compute_fingerprint(sheet, options_signature)
        if cached_group := load_cached_group(output_directory, name, fingerprint):
            groups[name] = cached_group
            reused_names.append(name)
        else:
            check_output_directory(output_directory / get_group_directory(name))
            tasks[name] = partial(run_group, job, sheet, options, Group(name, "failed", fingerprint=fingerprint))

    from pipelines.report.page import render_batch_index

    progress("Running the groups", len(groups) / len(sheets))
    write_files_atomically(output_directory, {_MARKER_FILE: b""})
    with open_worker_pool(jobs, scheduler if tasks else None) as workers:
        for name, outcome in workers.run_unordered(tasks):
            if outcome is None:
                outcome = Group(name, "failed", "Its worker died more than once, perhaps for lack of memory."), {}
            groups[name] = save_group(output_directory, *outcome)
            progress("Running the groups", len(groups) / len(sheets))
    batch_result = Batch(output_directory, {name: groups[name] for name in sheets}, tuple(reused_names))
    is_single_file = len(sources) == 1 and isinstance(sources[0], str | os.PathLike)
    file_name = get_file_name(str(sources[0])) if is_single_file else ""
    page = render_batch_index(batch_result, job=job, source=file_name, by=by, report=REPORT_FILE).encode(
        errors="replace"
    )
    write_files_atomically(output_directory, {SUMMARY_FILE: encode_csv(batch_result.to_frame()), INDEX_FILE: page})
    return batch_result


def _resolve_options(job: str, options: dict[str, Any]) -> tuple[dict[str, Any], ReadOptions, str]:
    """Validate `options`, and load the files that they name, so that a worker reads no file.

    Returns the job's keyword arguments, the reading options, and a signature that changes whenever either does.
    """
    if not isinstance(job, str):
        raise InputError('The job comes first and the data second: batch("fit", data, model=..., out=...)')
    if job not in JOB_FUNCTIONS:
        raise InputError(
            f"There is no job {job!r}.{suggest_name(job, JOB_FUNCTIONS)} Choose: {', '.join(JOB_FUNCTIONS)}."
        )
    try:
        bound = inspect.signature(JOB_FUNCTIONS[job]).bind(None, **options)
        bound.apply_defaults()
        reading_options = bound.arguments.pop("reading")
        reading = ReadOptions.from_keywords(**reading_options)
    except TypeError as error:
        raise InputError(f"The options do not suit {job}: {error}.") from None
    options = {name: value for name, value in bound.arguments.items() if name not in ("data", "out", "progress")}
    proposers = Job(options["search"], options["seed"], options["budget"]).settings["proposers"]
    if options.get("model") is not None:
        options["model"] = load_model(options["model"])
    if isinstance(options["truth"], str | os.PathLike):
        with add_error_prefix(str(options["truth"])):
            options["truth"] = read_toml(Path(options["truth"]))
    settings = {name: value.document if isinstance(value, Model) else value or None for name, value in options.items()}
    signature = repr([job, settings, reading, proposers, get_package_versions().get("ratelaw")])
    return options | reading_options, reading, signature


def _check_batch_directory(directory: Path, sources: list[Any]) -> None:
    """Raise InputError if `directory` is not writable, or if the batch would replace files that no batch wrote."""
    check_writable(directory, (SUMMARY_FILE, INDEX_FILE), sources)
    if (directory / _MARKER_FILE).exists():
        return
    for name in (SUMMARY_FILE, INDEX_FILE, GROUPS_DIRECTORY):
        if os.path.lexists(directory / name):
            raise InputError(f"{directory / name} is not part of a ratelaw batch. Choose another --out.")


def _load_group_sheets(sources: list[Any], by: str | None, reading: ReadOptions) -> dict[str, Sheet | InputError]:
    """Return each group's rows by its name, or the error from reading its file."""
    if by is None and len(sources) < 2:
        raise InputError("Give several tables, or name the column that labels the groups with --by.")
    sheets: dict[str, Sheet | InputError] = {}
    for label, source in zip(build_source_labels(sources), sources, strict=True):
        try:
            if by is None:
                sheets[label] = load_sheet(source, reading, f"table {label}")
            else:
                prefix = f"{label}/" if len(sources) > 1 else ""
                sheets |= {prefix + name: sheet for name, sheet in split_table(source, by, MAX_GROUPS, reading).items()}
        except InputError as error:
            if len(sources) == 1:
                raise
            sheets[label] = error
    if not 0 < len(sheets) <= MAX_GROUPS:
        raise InputError(f"There are {len(sheets):,} groups, but a batch takes from 1 to {MAX_GROUPS:,}.")
    return sheets


def _compute_fingerprint(sheet: Sheet, options_signature: str) -> str:
    """Hash a group's cells and options. Row numbers are excluded, since they shift whenever another group grows."""
    cell_hashes = pd.util.hash_pandas_object(sheet.cells, index=False).to_numpy().tobytes()
    header = repr([options_signature, list(sheet.cells), sheet.separator]).encode()
    return hashlib.sha256(header + cell_hashes).hexdigest()
