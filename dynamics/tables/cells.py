"""Classify the text of a cell, and parse numbers with either decimal mark."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass

import numpy as np
import pandas as pd

INVALID_CELL_HINT = "Correct it, blank it, or leave it out with --where, --since or --until"
_MISSING_VALUE_TOKENS = frozenset(
    {"", "na", "n/a", "n.a.", "#n/a", "nan", "nat", "null", "none", "missing", "-", "--", "—", "."}
)

# Typeset minus signs, and the full-width digits of East Asian keyboards.
_ASCII_TRANSLATION = str.maketrans("−–０１２３４５６７８９．，－＋", "--0123456789.,-+")
# The NUL padding of fixed-width exports, and the zero-width spaces of pasted text.
_INVISIBLE_CHARACTER_PATTERN = re.compile("[\0\u200b\ufeff]")
# `mark` is the decimal mark. `group` separates groups of three digits, or of two as in 1,23,456.
_NUMBER_PATTERN_BY_MARK = {
    mark: re.compile(
        rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group} '’]\d{{3}})+|[1-9]\d?(?:{re.escape(group)}\d\d)+[{group}]\d{{3}})"
        rf"(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?",
        re.ASCII,
    )
    for mark, group in ((".", ","), (",", "."))
}
MONTH_NAME = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE_PATTERN = re.compile(
    r"(?:[a-z]{3,9},? )?(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.] ?\d\d?[-/.] ?(?:\d{4}|\d\d)"
    rf"|(?:\d\d?(?:st|nd|rd|th|\.)?[- /]?)?{MONTH_NAME}\.?[- /]?"
    r"(?:\d\d?(?:st|nd|rd|th)?,?[- /])?(?:\d{4}|(?<=\D)\d\d))"
    r"(?:(?:,? +|T)\d\d?[:\d][-+:.,\dZ ]*(?:[ap]m|utc|gmt)?)?|\d{4}-\d\d",
    re.IGNORECASE,
)
# The groups are the days, up to three fields, the decimals, and the a or p of AM and PM.
CLOCK_TIME_PATTERN = re.compile(
    r"(?:(\d+) days?,? )?(\d+):([0-5]\d)(?::([0-5]\d))?(?:[.,](\d+))?(?: ?([ap])m)?", re.IGNORECASE
)
_VALUE_PATTERNS = (*_NUMBER_PATTERN_BY_MARK.values(), _DATE_PATTERN, CLOCK_TIME_PATTERN)


class CellError(Exception):
    """The cell at `row_index` cannot be parsed. The caller prepends the file, the column and the cell to `reason`."""

    def __init__(self, row_index: int, reason: str) -> None:
        super().__init__(reason)
        self.row_index = row_index


@dataclass(frozen=True)
class NumberParses:
    """A column parsed once with a decimal point and once with a decimal comma. NaN where parsing fails."""

    with_point: np.ndarray
    with_comma: np.ndarray

    @property
    def merged(self) -> np.ndarray:
        """`with_point`, and `with_comma` where that is NaN."""
        return np.where(np.isnan(self.with_point), self.with_comma, self.with_point)

    @property
    def required_marks(self) -> set[str]:
        """The decimal marks without which some cell does not parse."""
        is_point_valid, is_comma_valid = np.isfinite(self.with_point), np.isfinite(self.with_comma)
        is_required_by_mark = {".": is_point_valid & ~is_comma_valid, ",": is_comma_valid & ~is_point_valid}
        return {mark for mark, is_required in is_required_by_mark.items() if is_required.any()}

    @property
    def is_ambiguous(self) -> np.ndarray:
        """Whether each cell parses with both marks, to different numbers."""
        are_both_valid = np.isfinite(self.with_point) & np.isfinite(self.with_comma)
        return np.asarray(are_both_valid & (self.with_point != self.with_comma))

    @property
    def continuous_marks(self) -> set[str]:
        """The decimal marks under which the ambiguous cells are close to the adjacent unambiguous ones."""
        values_by_mark = {".": self.with_point, ",": self.with_comma}
        return {mark for mark, values in values_by_mark.items() if _is_continuous(values, self.is_ambiguous)}


def normalize_cell(cell: object) -> str:
    """Return the text of `cell` with collapsed whitespace and ASCII digits, or "" if it denotes a missing value."""
    if cell is None or cell is pd.NA:
        return ""
    text = " ".join(str(cell).split()).removeprefix("'")
    if not text.isascii():
        text = text.translate(_ASCII_TRANSLATION)
    return "" if text.casefold() in _MISSING_VALUE_TOKENS else text


def is_value(text: str) -> bool:
    """Return whether the normalised `text` is a number, a date or a clock time."""
    text = text.removesuffix("%").strip()
    return any(pattern.fullmatch(text) for pattern in _VALUE_PATTERNS)


def is_date(text: str) -> bool:
    return _DATE_PATTERN.fullmatch(text) is not None


def remove_invisible_characters(text: str) -> str:
    return _INVISIBLE_CHARACTER_PATTERN.sub("", text)


def fold_name(name: str, *, keep_unit: bool = False) -> str:
    """Return `name` case-folded, without spaces, underscores or, unless `keep_unit`, a final unit in brackets."""
    name = unicodedata.normalize("NFKC", remove_invisible_characters(name)).strip()
    if not keep_unit:
        name = re.sub(r"(?<=.)(\(.*\)|\[.*\])$", "", name).strip()
    return re.sub(r"[\s_]+", "", re.sub(r"^\[(.*)\]$", r"\1", name)).casefold()


def parse_with_both_marks(texts: np.ndarray) -> NumberParses:
    """Parse the normalised `texts` of one column with each decimal mark."""
    codes, unique_texts = pd.factorize(texts)
    # 12% is read as 12, which is only safe if no cell of the column is a fraction with no percent sign.
    if all(text.endswith("%") for text in unique_texts if text):
        unique_texts = np.array([text.removesuffix("%").strip() for text in unique_texts], dtype=object)

    def parse_numbers(decimal_mark: str, thousands_separator: str) -> np.ndarray:
        translation = str.maketrans(decimal_mark, ".", f"{thousands_separator} '’")
        is_number = _NUMBER_PATTERN_BY_MARK[decimal_mark].fullmatch
        numbers = [float(text.translate(translation)) if is_number(text) else np.nan for text in unique_texts]
        return np.array(numbers)[codes]

    return NumberParses(parse_numbers(".", ","), parse_numbers(",", "."))


def resolve_numbers(texts: np.ndarray, parses: NumberParses, file_marks: set[str], separator: str) -> np.ndarray:
    """Return the numbers of a column, or raise CellError.

    An ambiguous cell such as 1,234 is resolved by the other cells of the column, then by `file_marks` (the decimal
    marks of the whole file), and then by the file's `separator`.
    """
    values = parses.merged
    is_invalid = ~np.isfinite(values) & (texts != "")
    if is_invalid.any():
        raise CellError(int(is_invalid.argmax()), f"is not a number. {INVALID_CELL_HINT}")
    is_ambiguous = parses.is_ambiguous
    if not is_ambiguous.any():
        return values
    marks = parses.required_marks or file_marks
    if marks == {"."}:
        return values
    if marks == {","}:
        return np.where(is_ambiguous, parses.with_comma, values)
    has_comma = np.array(["," in text for text in texts[is_ambiguous]])
    if separator not in (";", "") and not has_comma.any():
        return values
    if not marks and has_comma.all() and separator == ";":  # files use semicolons when the comma is the decimal mark
        return parses.with_comma
    row_index = int(is_ambiguous.argmax())
    raise CellError(
        row_index,
        f"could be {parses.with_point[row_index]:g} or {parses.with_comma[row_index]:g}. "
        "Save the table without thousands separators, with another number of decimals, or as numbers in .xlsx",
    )


def _is_continuous(values: np.ndarray, is_ambiguous: np.ndarray) -> bool:
    """Return whether ambiguous cells are within a factor of 10 of adjacent unambiguous ones, as 1,074 is of 950."""
    is_nonzero = np.abs(values) > 0
    log_ratios = np.abs(np.diff(np.log10(np.abs(values[is_nonzero]))))
    boundary_log_ratios = log_ratios[np.diff(is_ambiguous[is_nonzero])]
    return bool(len(boundary_log_ratios) and boundary_log_ratios.max() < 1)
