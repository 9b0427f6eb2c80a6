"""Conversion of results to DataFrames, and of DataFrames to CSV that is safe to open in a spreadsheet."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from dynamics.results.record import Data, Parameter, Record
from dynamics.statistics.estimates import Band
from dynamics.tables.dates import build_date_column

Column = tuple[str, Any]  # the name and the values
_CELLS_PER_CHUNK = 200_000


def build_frame(columns: Iterable[Column]) -> pd.DataFrame:
    """Return a DataFrame of `columns`. Their names may repeat, as when a state is called `x_low`."""
    names, values = zip(*columns, strict=True)
    return pd.DataFrame(dict(enumerate(values)), copy=False).set_axis(list(names), axis="columns")


def build_time_columns(data: Data, times: np.ndarray, positions: np.ndarray | None = None) -> list[Column]:
    """Return the column of times or dates, then `t` in days if it holds dates, then the column of any `positions`."""
    times_or_dates = times if data.origin is None else build_date_column(data.origin, times, data.zone)
    columns: list[Column] = [(data.time_name or "t", times_or_dates)]
    if data.origin and data.time_name != "t":
        columns.append(("t", times))
    if positions is not None:
        columns.append((data.space_name or "x", positions))
    return columns


def iter_band_columns(bands: Mapping[str, Band]) -> Iterator[Column]:
    """Yield the columns NAME, NAME_low and NAME_high of each band."""
    for name, band in bands.items():
        yield from [(name, band.value), (f"{name}_low", band.low), (f"{name}_high", band.high)]


def build_curves_frame(result: Record) -> pd.DataFrame:
    """Return the table of curves.csv, which has one row per row of the data."""
    data = result.data
    columns: list[Column] = []
    if data.run_index is not None and len(data.run_names) > 1:
        columns.append((data.run_name or "run", np.array(data.run_names, object)[data.run_index.astype(int)]))
    if data.times is not None:
        columns += build_time_columns(data, data.times, data.positions)
    if result.kind == "distil":
        ((target, measurement),) = result.measurements.items()
        columns += [(name, values) for name, values in data.columns.items() if name not in (target, "t")]
        if "t" in data.columns and data.times is None:
            columns.append(("t", data.columns["t"]))
        columns += [(target, measurement.predicted), (f"{target}_data", measurement.data)]
    return build_frame([*columns, *iter_band_columns(result.curves | _build_constant_bands(result))])


def _build_constant_bands(result: Record) -> dict[str, Band]:
    """Return each constant's value and interval, broadcast to the rows of the data. They may differ by run."""
    parameters, data = result.parameters, result.data
    bands = {}
    for name in dict.fromkeys(result.symbols.values()):
        by_run = [parameters.get(f"{name}[{run}]", parameters.get(name)) for run in data.run_names]
        estimates = [(constant.value, *constant.interval) for constant in by_run if constant and constant.interval]
        if estimates and name not in result.curves and data.run_index is not None:
            differs_by_run = len(set(estimates)) > 1
            by_row = np.array(estimates, float)[data.run_index.astype(int) if differs_by_run else [0]]
            bands[name] = Band(*np.broadcast_to(by_row, (len(data.run_index), 3)).T)
    return bands


def build_constants_frame(result: Record) -> pd.DataFrame:
    """Return the model's constants, then those of each formula or reaction, which the column `of` names."""
    owners: list[tuple[str, Mapping[str, Parameter]]] = [("", result.parameters)]
    owners += [(name, parameter.constants) for name, parameter in result.parameters.items()]
    owners += [(reaction.reaction, reaction.constants) for reaction in result.reactions]
    owners += [(name, evidence.constants) for name, evidence in result.evidence.items()]
    rows = [
        (name, owner, constant.value, constant.std_error, *constant.interval)
        for owner, constants in owners
        for name, constant in constants.items()
        if constant.interval
    ]
    frame = pd.DataFrame(rows, columns=["name", "of", "value", "std_error", "low", "high"]).drop_duplicates("name")
    return frame.astype(dict.fromkeys(frame.columns[2:], float)).set_index("name")


def build_errors_frame(result: Record) -> pd.DataFrame:
    """Return the error metrics of each series, on the fitted rows and on any held-out rows."""
    subsets = {"fitted": result.measurements, "held out": result.holdout.measurements if result.holdout else {}}
    rows = [
        {"name": name, "rows": subset, **asdict(measurement.errors)}
        for subset, measurements in subsets.items()
        for name, measurement in measurements.items()
    ]
    return pd.DataFrame(rows).set_index("name")


def encode_csv(frame: pd.DataFrame) -> Iterator[bytes]:
    """Yield `frame` as CSV in chunks, so that a long table is never in memory twice."""
    yield _encode_rows([[_quote_cell(str(name))] for name in frame.columns])
    # Dates are converted before chunking, or each chunk would select its own date format.
    columns = [
        column.astype(str).where(column.notna()) if column.dtype.kind == "M" else column for _, column in frame.items()
    ]
    chunk_row_count = max(_CELLS_PER_CHUNK // len(columns), 1)
    for first_row in range(0, len(frame), chunk_row_count):
        yield _encode_rows([_format_cells(column.iloc[first_row : first_row + chunk_row_count]) for column in columns])


def _encode_rows(columns: list[list[str]]) -> bytes:
    return ("\n".join(map(",".join, zip(*columns, strict=True))) + "\n").encode(errors="replace")


def _format_cells(column: pd.Series) -> list[str]:
    if column.dtype.kind == "f":  # the JSON encoder formats floats several times as fast as pandas
        return msgspec.json.encode(column.tolist())[1:-1].decode().replace("null", "").split(",")
    return [_quote_cell(cell) if isinstance(cell, str) else str(cell) for cell in column.to_numpy(object, na_value="")]


def _quote_cell(cell: str) -> str:
    cell = _escape_spreadsheet_formula(cell)
    return '"{}"'.format(cell.replace('"', '""')) if re.search('[,"\n]', cell) else cell


def encode_petab_table(rows: Sequence[Mapping[str, str]]) -> bytes:
    """Return `rows` as TSV. Signed numbers and lists of them are not escaped, since other tools must parse them."""

    def escape_cell(cell: str) -> str:
        is_numeric = re.fullmatch(r"(inf|[-+\d.eE; ])*", cell, re.IGNORECASE)
        return cell if is_numeric else _escape_spreadsheet_formula(cell)

    frame = pd.DataFrame(list(rows)).fillna("").rename(columns=_escape_spreadsheet_formula).map(escape_cell)
    return frame.to_csv(sep="\t", index=False, lineterminator="\n").encode(errors="replace")


def _escape_spreadsheet_formula(cell: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `cell`.

    Line ends become LF, since a lone CR would not be quoted and would start a new row.
    """
    is_formula = cell.lstrip().startswith(tuple("=+-@")) and not re.fullmatch(r"[-+][\d.]+", cell)
    cell = re.sub(r"\r\n?", "\n", cell)
    return f"'{cell}" if is_formula else cell
