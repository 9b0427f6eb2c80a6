"""One group of a batch: running its job in a worker, and saving its directory."""

from __future__ import annotations

import hashlib
import math
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from dynamics.errors import FitError, InputError
from dynamics.expressions import format_formula
from dynamics.results.record import FORMAT, Status
from dynamics.tables.sheet import Sheet
from pipelines.jobs.calibration import FailedFit, calibrate
from pipelines.jobs.distillation import distil
from pipelines.jobs.identification import identify
from pipelines.result import Result
from pipelines.storage.files import OUTPUT_FILES, write_files_atomically
from pipelines.storage.saving import contains_result, encode_output_files
from pipelines.text.findings import get_constants, list_findings
from pipelines.text.typesetting import format_percent, format_plain_text, format_with_error

JOB_FUNCTIONS: dict[str, Callable[..., Result]] = {"fit": calibrate, "discover": identify, "distil": distil}
GROUPS_DIRECTORY = "groups"
RECORD_FILE = "record.json"

_JOB_LOCK = threading.Lock()  # a Dask worker may have threads, but Matplotlib and the thread limits are global


@dataclass(frozen=True)
class Group:
    """The outcome of one group's job. The field names are the keys of record.json."""

    name: str
    status: Status
    message: str = ""
    folder: str = ""  # relative to the batch's directory; empty if the job saved no result
    values: dict[str, float | str | None] = field(default_factory=dict)  # its row of summary.csv
    shown: dict[str, str] = field(default_factory=dict)  # its row of index.html, with rounded numbers
    fingerprint: str = ""  # hash of the data and the options; empty if a later batch should retry the job
    notes: str = ""
    format: int = FORMAT


def get_group_directory(name: str) -> str:
    """Return the relative directory of the group `name`, which is unique even on a case-insensitive file system."""
    slug = re.sub(r"[^\w-]+", "-", name, flags=re.ASCII).strip("-")[:40]
    return f"{GROUPS_DIRECTORY}/{slug}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"


def load_cached_group(batch_directory: Path, name: str, fingerprint: str) -> Group | None:
    """Return the saved outcome of the group `name`, if it has this `fingerprint` and none of its files is missing."""
    relative_directory = get_group_directory(name)
    directory = batch_directory / relative_directory
    with suppress(OSError, msgspec.DecodeError):
        group = msgspec.json.decode((directory / RECORD_FILE).read_bytes(), type=Group)
        is_complete = group.folder == relative_directory and all((directory / file).is_file() for file in OUTPUT_FILES)
        if group.fingerprint == fingerprint and (is_complete or not group.folder):
            return group
    return None


def save_group(batch_directory: Path, group: Group, files: Mapping[str, bytes]) -> Group:
    """Save `files` and record.json, and return the saved group. A failure never replaces a previous result.

    record.json is written last, so that after a kill the group is at worst repeated.
    """
    relative_directory = get_group_directory(group.name)
    directory = batch_directory / relative_directory
    if files and not (group.status == "failed" and contains_result(directory)):
        (directory / RECORD_FILE).unlink(missing_ok=True)
        write_files_atomically(directory, files)
        group = replace(group, folder=relative_directory)
    write_files_atomically(directory, {RECORD_FILE: msgspec.json.encode(group)})
    return group


def run_group(job: str, sheet: Sheet, options: dict[str, Any], group: Group) -> tuple[Group, dict[str, bytes]]:
    """Run `job` on `sheet`, and return `group` with the outcome, and the output files by name.

    The files are returned as bytes, since a worker need not share a file system with the caller.
    """
    # Thread limits apply only to loaded libraries. With one thread, all workers give identical results.
    import scipy.linalg  # noqa: F401
    from threadpoolctl import threadpool_limits

    with _JOB_LOCK, threadpool_limits(1):
        try:
            try:
                result = JOB_FUNCTIONS[job](sheet, **options)
            except FailedFit as failure:
                result = failure.result
            if result.status == "out-of-budget" and result.seconds < 0.9 * (options["budget"] or math.inf):
                raise KeyboardInterrupt  # the search caught an interrupt, in order to return its incumbent
            files = {name: b"".join(chunks) for name, chunks in encode_output_files(result).items()}
        except InputError as error:  # not cached: it is cheap to reproduce, and its row number may change
            return replace(group, message=str(error), fingerprint=""), {}
        except FitError as error:
            return replace(group, message=str(error)), {}
        except Exception as error:
            return replace(group, message=f"A fault in ratelaw: {error!r}", fingerprint=""), {}
    if not result.is_usable:
        return replace(group, status="failed", message=result.message), files
    return _add_summary_row(replace(group, status=result.status, message=result.message), result), files


def _add_summary_row(group: Group, result: Result) -> Group:
    """Return `group` with the formulas, constants, errors and notes of `result`."""
    values: dict[str, float | str | None] = {}
    display_values = {}
    for finding in list_findings(result):
        values[f"{finding.name}_formula"] = None if finding.formula is None else format_formula(finding.formula)
        values[f"{finding.name}_verdict"] = finding.badge
        heading = f"d{finding.name}/dt" if finding.role == "derivative" else finding.name
        text = "no short formula" if finding.formula is None else format_plain_text(finding.formula)
        display_values[heading] = f"{text} [{finding.badge}]"
    for name, constant in get_constants(result).items():
        limits = dict(zip((f"{name}_low", f"{name}_high"), constant.interval or (), strict=True))
        values |= {name: constant.value, f"{name}_std_error": constant.std_error, **limits}
        display_values.setdefault(name, format_with_error(constant.value, constant.std_error))
    held_out = result.holdout.measurements if result.holdout else {}
    for suffix, measurements in {"error": result.measurements, "holdout_error": held_out}.items():
        errors = {f"{name}_{suffix}": measurement.errors.relative_l2 for name, measurement in measurements.items()}
        values |= errors
        if errors:
            max_error = None if None in errors.values() else max(filter(None, errors.values()), default=0.0)
            display_values[f"Largest {suffix.replace('_', ' ')}"] = format_percent(max_error)
    return replace(group, values=values, shown=display_values, notes=" ".join(result.notes))
