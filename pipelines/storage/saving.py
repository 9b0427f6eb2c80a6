"""Saving and loading of a result. A failed save leaves the previous files intact, and loading uses no pickle."""

from __future__ import annotations

import base64
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from sympy import Basic, Expr

from dynamics.errors import InputError
from dynamics.expressions import find_names, format_formula, parse_formula
from dynamics.models.file import MAX_EXPANDED_LENGTH
from dynamics.models.form_file import build_operators
from dynamics.results.record import FORMAT, Parameter
from pipelines.result import Result
from pipelines.storage import files
from pipelines.storage.files import CURVES_FILE, ESTIMATES_FILE, OUTPUT_FILES, REPORT_FILE, RESULT_FILE
from pipelines.storage.integrity import find_inconsistent_field
from pipelines.storage.migration import restore_initial_formulas

OutputDirectory = str | os.PathLike[str] | None

MAX_BYTES = 4_000_000_000

_HEADER_PATTERN = rb'\{"format":\d+,"kind":"(fit|discover|distil)"'
_SINGLE_LINE_FIELDS = {
    "correlations",
    "curves",
    "data",
    "dense_curves",
    "holdout",
    "measurements",
    "networks",
    "parameter_table",
    "predictive_checks",
    "runs",
    "system",
}
_MAX_JSON_LIST_SIZE = 20_000  # a larger array is saved as base64, at half the size and a tenth of the time
_ESTIMATE_FIELDS = {"value", "std_error", "interval"}
_OPTIONAL_FIELDS = {"profile", "spread", "spread_interval", "shrinkage"}  # saved only if they are set


@dataclass(frozen=True)
class _Header:
    """The fields of result.json that are needed to decode the others."""

    format: int
    symbols: dict[str, str] = field(default_factory=dict)


def save(result: Result, out: str | os.PathLike[str]) -> None:
    """Write result.json, curves.csv and report.html into the directory `out`, leaving its other files unchanged."""
    directory = Path(out)
    check_output_directory(directory, with_estimates=bool(result.parameter_table))
    has_previous_result = contains_result(directory)
    files.write_files_atomically(directory, encode_output_files(result))
    if result.parameter_table:
        from pipelines.text.frames import encode_petab_table

        files.write_files_atomically(directory, {ESTIMATES_FILE: encode_petab_table(result.parameter_table)})
    elif has_previous_result:
        (directory / ESTIMATES_FILE).unlink(missing_ok=True)


def encode_output_files(result: Result) -> dict[str, Iterable[bytes]]:
    """Return each file's content by file name, in lazy chunks, so that a large result is never in memory twice."""
    from pipelines.report import render_report  # slow to import
    from pipelines.text.frames import encode_csv

    return {
        RESULT_FILE: encode_result(result),
        CURVES_FILE: encode_csv(result.to_frame()),
        REPORT_FILE: [render_report(result).encode(errors="replace")],
    }


def check_output_directory(directory: OutputDirectory, sources: Any = (), with_estimates: bool = False) -> None:
    """Raise InputError if `directory` is not writable, or if saving would replace anything but a previous result.

    `sources` are the job's inputs. `with_estimates` extends the check to petab-estimates.tsv.
    """
    if directory is None:
        return
    names = (*OUTPUT_FILES, ESTIMATES_FILE) if with_estimates else OUTPUT_FILES
    files.check_writable(Path(directory), names, sources)
    files.check_replaceable(Path(directory), names, _HEADER_PATTERN, "result")


def contains_result(directory: Path) -> bool:
    """Return whether `directory` contains a saved result, after completing any interrupted save."""
    files.recover_pending_write(directory, OUTPUT_FILES)
    return files.has_header(directory / RESULT_FILE, _HEADER_PATTERN)


def encode_result(result: Result) -> Iterator[bytes]:
    """Yield result.json in chunks, as strict JSON. Small fields are indented, and each large one takes one line."""
    for index, (name, value) in enumerate(vars(result).items()):
        yield b'%s\n  "%s": ' % (b"," if index else b"{", name.encode())
        if name in _SINGLE_LINE_FIELDS:
            yield msgspec.json.encode(value, enc_hook=_encode_value)
        else:
            encoded = msgspec.json.encode(_drop_unused_fields(value), enc_hook=_encode_value)
            yield msgspec.json.format(encoded).replace(b"\n", b"\n  ")
    yield b"\n}\n"


def _drop_unused_fields(value: Any) -> Any:
    """Convert nested dataclasses to dicts, omitting a constant's curve fields and a varying curve's estimate fields."""
    if isinstance(value, Parameter):
        is_curve = value.verdict or value.formula is not None or value.front
        field_names = set(vars(value)) if is_curve else {*_ESTIMATE_FIELDS, "confounded_with", *_OPTIONAL_FIELDS}
        field_names -= {name for name in _OPTIONAL_FIELDS if getattr(value, name) in (None, ())}
        if not value.interval:
            field_names -= _ESTIMATE_FIELDS
        value = {name: entry for name, entry in vars(value).items() if name in field_names}
    elif is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: _drop_unused_fields(entry) for key, entry in value.items()}
    if isinstance(value, tuple):
        return [_drop_unused_fields(entry) for entry in value]
    return value


def _encode_value(value: Any) -> Any:
    """Convert a formula or a NumPy value to a type that msgspec can encode."""
    if isinstance(value, Basic):
        return format_formula(value)
    if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size > _MAX_JSON_LIST_SIZE:
        return {"shape": value.shape, "float64": np.ascontiguousarray(value, "<f8").data.cast("B")}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise NotImplementedError(f"{type(value)} cannot be serialised in a result")


def load(path: str | os.PathLike[str]) -> Result:
    """Read a saved result. `path` is its directory or its result.json. Nothing in the file is executed."""
    file = Path(path) / RESULT_FILE if Path(path).is_dir() else Path(path)

    def decode_value(target_type: type, value: Any) -> Any:
        if target_type is Expr:
            names = [name for name in find_names(value) if name != "pi" or name in header.symbols]
            max_tokens = 2 * MAX_EXPANDED_LENGTH  # a saved formula has its terms substituted
            return parse_formula(value, names, functions=build_operators({"space": True}), max_tokens=max_tokens)
        if isinstance(value, dict):
            return np.frombuffer(base64.b64decode(value.get("float64", "")), "<f8").reshape(value.get("shape", ()))
        array = np.array(value)
        return array if array.dtype.kind in "iuf" else np.array(value, float)

    if file.name == RESULT_FILE and not file.exists():
        files.recover_pending_write(file.parent, OUTPUT_FILES)
    try:
        if file.stat().st_size > MAX_BYTES:
            raise InputError(f"{file} is larger than the limit of {MAX_BYTES // 10**9} GB.")
        content = file.read_bytes()
        header = msgspec.json.decode(content, type=_Header)
        if header.format != FORMAT:
            raise InputError(
                f"{file} has format {header.format}, and this version reads format {FORMAT}. Update ratelaw."
            )
        result = msgspec.json.decode(content, type=Result, dec_hook=decode_value)
        if field_name := find_inconsistent_field(result):
            raise ValueError(f"its `{field_name}` does not agree with the rest")
        return restore_initial_formulas(result)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except InputError:
        raise
    except (msgspec.DecodeError, ValueError, OverflowError, RecursionError) as error:
        raise InputError(
            f"{file} is damaged, or is not a ratelaw result: {error}. "
            "Restore it from a copy, or run the job again with a new directory as --out."
        ) from None
