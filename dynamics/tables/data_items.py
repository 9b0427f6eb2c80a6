"""The columns to which NONMEM, Monolix and rxode2 give a meaning (data items), and the rows they treat as comments."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from dynamics.errors import InputError
from dynamics.tables.cells import fold_name
from dynamics.tables.columns import Columns, match_name, normalize_cells
from dynamics.tables.options import ReadOptions
from dynamics.tables.sheet import Sheet
from dynamics.tables.units import split_unit

# Each data item's column names, as `fold_name` returns them.
ITEM_ALIASES = {
    "ID": ("id", "l1", "subj", "subjid", "usubjid"),
    "OCC": ("occ", "occasion", "occ1", "occ2", "period", "study", "studyid"),
    "DATE": ("date", "dat1", "dat2", "dat3"),
    "AMT": ("amt",),
    "DV": ("dv",),
    "EVID": ("evid", "eventid"),
    "MDV": ("mdv", "ignoredobservation"),
    "RATE": ("rate", "infrate", "infusionrate"),
    "DUR": ("dur", "duration", "tinf", "infdur", "infusionduration", "infusiontime"),
    "ADDL": ("addl", "additionaldoses"),
    "II": ("ii", "tau", "interdoseinterval"),
    "SS": ("ss", "steadystate"),
    "CMT": ("cmt", "compartment"),
    "ADM": ("adm", "admid", "administrationid"),
    "DVID": ("dvid", "ytype", "observationid"),
    "CENS": ("cens", "censored", "censoring", "blq", "bql", "bloq", "blqflag", "blqfl"),
    "LIMIT": ("limit",),
    "IGNORE": ("ignore", "ignoredline"),
    "CONTROL": ("pcmt", "call", "cont", "l2", "xvid1", "xvid2", "xvid3", "xvid4", "xvid5"),
}
# Without the underscore, which `fold_name` removes, these are ordinary column names.
_UNDERSCORED_CONTROL_ITEMS = ("raw_", "mrg_", "rpt_", "repl_")
_ITEM_BY_ALIAS = {alias: item for item, aliases in ITEM_ALIASES.items() for alias in aliases}
_ITEMS_WITH_TIME_UNIT = ("RATE", "DUR", "II")
_FALSE_TOKENS = ("", ".", "0", "n", "no", "f", "false")
_NUMBER_OR_TIME = r"[-+]?[\d.]+(?::\d\d)*"


def get_item(column_name: str) -> str | None:
    """Return the key of ITEM_ALIASES that has the alias `column_name`, ignoring case, spacing and a unit."""
    if column_name.strip().casefold() in _UNDERSCORED_CONTROL_ITEMS:
        return "CONTROL"
    item = _ITEM_BY_ALIAS.get(fold_name(split_unit(column_name)[0]))
    return item if item in _ITEMS_WITH_TIME_UNIT else _ITEM_BY_ALIAS.get(fold_name(column_name))


def find_item_columns(column_names: Iterable[str], *items: str) -> list[str]:
    """Return the `column_names` that are aliases of one of `items`, which are keys of ITEM_ALIASES."""
    return [name for name in column_names if get_item(name) in items]


def find_dose_columns(source: str, column_names: Iterable[str], options: ReadOptions) -> list[str]:
    """Return the columns of dose amounts, or an empty list if the table does not hold dose records."""
    names = list(column_names)
    requested_columns = [match for name in options.dose_columns if (match := match_name(source, name, names))]
    if requested_columns or not find_item_columns(names, "ID", "DV", "EVID", "MDV"):
        return requested_columns
    return find_item_columns(names, "AMT")


def find_uninformative_items(sheet: Sheet, columns: Columns) -> frozenset[str]:
    """Return the columns that are named like a data item, but whose cells distinguish no kinds of row."""
    names = set()
    for name in find_item_columns(columns.names, "CENS", "DVID", "CMT"):
        texts, item = pd.Series(normalize_cells(sheet.cells[name])), get_item(name)
        if item == "CENS":
            is_uninformative = bool(texts.str.casefold().isin(_FALSE_TOKENS).all())
        else:
            is_row_label = item == "DVID" and texts.is_unique
            is_uninformative = is_row_label or (name in columns.column_errors and texts.nunique() == 1)
        if is_uninformative:
            names.add(name)
    return frozenset(names)


def is_record_code(column_name: str) -> bool:
    """Return whether a column describes single records, as EVID and CMT do, and so never labels runs."""
    return get_item(column_name) not in (None, "ID", "OCC", "DV")


def drop_comment_rows(sheet: Sheet, options: ReadOptions) -> Sheet:
    """Remove the dose records that are commented out with # or C, in the first column or in a column named C."""
    names = list(sheet.cells.columns)
    if not find_dose_columns(sheet.source, names, options):
        return sheet
    is_comment = np.zeros(len(sheet.cells), bool)
    for name in names:
        if (name == names[0] or fold_name(name) == "c") and sheet.cells[name].dtype.kind not in "biufMm":
            is_comment |= _find_comment_rows(sheet, name, options)
    if not is_comment.any():
        return sheet
    step = f"{is_comment.sum():,} row(s) commented out with # or C left out"
    return replace(sheet, cells=sheet.cells[~is_comment], steps=(*sheet.steps, step))


def _find_comment_rows(sheet: Sheet, name: str, options: ReadOptions) -> np.ndarray:
    """Return whether each row is commented out in the column `name`. Raise InputError if that is ambiguous."""
    texts = pd.Series(normalize_cells(sheet.cells[name]))
    is_marked = texts.str.match("#") | texts.str.fullmatch(rf"[Cc] ?(?:{_NUMBER_OR_TIME})?")
    if is_marked.all() or not texts[~is_marked].str.fullmatch(f"(?:{_NUMBER_OR_TIME})?").all():
        # The column holds text labels, so C1 is one of them. #3 is a label only if they all start with #.
        is_marked = texts.str.match("#")
        return np.asarray(is_marked & (not is_marked.all()))

    # C1 comments out a record of subject 1, but if most of its records are so marked, it may be a control subject.
    row_counts, identifiers = texts.value_counts(), texts.str.lstrip("#Cc ")
    unmarked_counts = texts[~is_marked].value_counts()
    is_ambiguous = texts.str.match(r"[Cc] ?\d") & texts.duplicated(keep=False)
    is_ambiguous &= texts.map(row_counts) >= identifiers.map(unmarked_counts).fillna(0)

    # C with no number is a flag only in an otherwise empty column. Among numbers, it may label a control group.
    label_counts = unmarked_counts.drop(["", "."], errors="ignore")
    if fold_name(name) != "c" and not set(label_counts.index) <= {"0"}:
        is_single_letter = texts.isin(["C", "c"])
        is_group = 1 < label_counts.median() <= 2 * is_single_letter.sum()
        is_marked &= ~is_single_letter
        is_ambiguous |= is_single_letter & (not is_group)
    if not is_ambiguous.any():
        return np.asarray(is_marked)
    if any(match_name(sheet.source, run_column, [name]) for run_column in options.run):
        return np.asarray(texts.str.match("#"))
    index = int(is_ambiguous.argmax())
    raise InputError(
        f"{sheet.source}, row {sheet.cells.index[index]}: {texts[index]!r} under {name!r} could be a label or a "
        f'mark that comments rows out. Delete its rows, or keep it with --run "{name}".'
    )
