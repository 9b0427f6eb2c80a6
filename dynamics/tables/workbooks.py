"""Read the table in an .xlsx, .xls or .ods workbook as rows of text."""

from __future__ import annotations

import datetime
import io
import re
import zipfile
import zlib
from typing import Any
from xml.etree import ElementTree

import python_calamine as calamine

from dynamics.errors import InputError
from dynamics.tables.formula_cells import FormulaCells, scan_ods, scan_xls, scan_xlsx_sheet
from dynamics.tables.header import Row, count_values
from dynamics.tables.sheet import SAMPLE_LINE_COUNT, check_size

WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # the magic numbers of .xlsx and .ods, and of .xls
MAX_UNPACKED_BYTES = 100_000_000

_FILLED_CELL_PATTERN = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)(\d+)"[^>/]*>')


def read_workbook(source: str, content: bytes, sheet_name: str, min_values_per_row: int) -> list[Row]:
    """Return the rows of the sheet `sheet_name` or, if that is empty, of the only sheet that holds a table.

    A sheet holds a table if at least two rows have `min_values_per_row` numbers or dates.
    """

    def read_rows(name: str, max_row_count: int | None = None) -> list[Row]:
        _check_extent(source, xml_by_name.get(name, b""))
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        check_size(source, sheet.total_height - SAMPLE_LINE_COUNT, sheet.width)
        return _format_rows(sheet.to_python(skip_empty_area=False, nrows=max_row_count, preserve_errors=True))

    def has_table(name: str) -> bool:
        return sum(count_values(row) >= min_values_per_row for row in read_rows(name, SAMPLE_LINE_COUNT)) > 1

    try:
        xml_by_name, is_uncalculated = _extract_xlsx_sheets(source, content)
        workbook = calamine.load_workbook(io.BytesIO(content))
        all_names = [sheet.name for sheet in workbook.sheets_metadata if sheet.typ == calamine.SheetTypeEnum.WorkSheet]
        table_names = [sheet_name] if sheet_name in all_names else list(filter(has_table, all_names))
        if sheet_name not in all_names and (sheet_name or len(table_names) > 1):
            raise InputError(
                f"{source} has tables on the sheets {', '.join(table_names)}. "
                f"Name one or more of them like this: '{source}#{next(iter(table_names), 'Sheet1')}'"
            )
        scanned_names = table_names or all_names
        if content.startswith(b"PK"):
            formulas_by_name = _scan_archive(content, xml_by_name, scanned_names, is_uncalculated)
        else:
            formulas_by_name = scan_xls(content, workbook.sheet_names)
        for name in scanned_names:
            if address := formulas_by_name.get(name, FormulaCells()).first_unsaved_address:
                raise InputError(
                    f"{source}, sheet {name!r}, cell {address}: the formula has no saved value. "
                    "Open the workbook in a spreadsheet program, recalculate it and save it."
                )
        if not table_names:
            return []
        rows = read_rows(table_names[0])
        for (row_index, column_index), text in formulas_by_name.get(table_names[0], FormulaCells()).errors.items():
            if row_index < len(rows) and column_index < len(rows[row_index]):
                rows[row_index][column_index] = text
        return rows
    except (calamine.CalamineError, zipfile.BadZipFile, zlib.error, KeyError, OSError, SyntaxError) as error:
        raise InputError(f"{source} is not a readable workbook ({error}). Save it as CSV or .xlsx.") from None


def _scan_archive(
    content: bytes, xml_by_name: dict[str, bytes], sheet_names: list[str], is_uncalculated: bool
) -> dict[str, FormulaCells]:
    """Return the misread formulas of an .ods, or of the sheets `sheet_names` of an .xlsx."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    if "content.xml" in archive.namelist():
        return scan_ods(archive.read("content.xml"))
    return {name: scan_xlsx_sheet(xml_by_name.get(name, b""), is_uncalculated) for name in sheet_names}


def _extract_xlsx_sheets(source: str, content: bytes) -> tuple[dict[str, bytes], bool]:
    """Return the XML of each sheet by name, and whether the formulas are uncalculated. Only .xlsx has either."""
    if not content.startswith(b"PK"):
        return {}, False
    archive = zipfile.ZipFile(io.BytesIO(content))
    if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
        raise InputError(f"{source} unpacks to over {MAX_UNPACKED_BYTES // 10**6} MB. Save the table as CSV.")
    if "xl/workbook.xml" not in archive.namelist():
        return {}, False
    workbook = ElementTree.XML(archive.read("xl/workbook.xml"))
    relationships = ElementTree.XML(archive.read("xl/_rels/workbook.xml.rels"))
    path_by_id = {
        relationship.get("Id"): "xl/" + relationship.attrib["Target"].removeprefix("/xl/")
        for relationship in relationships
    }
    xml_by_name = {
        sheet.attrib["name"]: archive.read(path_by_id[relationship_id])
        for sheet in workbook.iterfind(".//{*}sheet")
        for attribute, relationship_id in sheet.items()
        if attribute.endswith("}id") and relationship_id
    }
    return xml_by_name, any(element.get("fullCalcOnLoad") in ("1", "true") for element in workbook)


def _check_extent(source: str, xml: bytes) -> None:
    """Apply `check_size` to the bounding box of the cells. calamine allocates all of it, even for one distant cell."""
    row_count, column_labels = 0, set()
    for match in _FILLED_CELL_PATTERN.finditer(xml):
        row_count = max(row_count, int(match[2]))
        column_labels.add(match[1])
    check_size(source, row_count - SAMPLE_LINE_COUNT, max(map(_parse_column_label, column_labels), default=0))


def _parse_column_label(label: bytes) -> int:
    """Return the 1-based column number of a label such as b"AB"."""
    return sum((letter - ord("A") + 1) * 26**exponent for exponent, letter in enumerate(reversed(label)))


def _format_rows(rows: list[list[Any]]) -> list[Row]:
    clock_time_indices = {
        index for row in rows[:SAMPLE_LINE_COUNT] for index, cell in enumerate(row) if isinstance(cell, datetime.time)
    }
    return [[_format_cell(cell, index in clock_time_indices) for index, cell in enumerate(row)] for row in rows]


def _format_cell(cell: Any, is_clock_time_column: bool) -> str:
    if is_clock_time_column and isinstance(cell, datetime.date) and cell.year == 1900:
        # In the format h:mm, 25 hours are 1:00 on day 1 of the calendar, which also counts a 29 February 1900.
        epoch = datetime.datetime(1899, 12, 30 if cell.month > 2 else 31)
        cell = datetime.datetime.fromisoformat(str(cell)) - epoch
    text = cell.value if isinstance(cell, calamine.CellError) else str(cell)
    if not isinstance(cell, float):
        return text
    # With exactly three decimals, the decimal point could be parsed as a thousands separator.
    has_three_decimals = text[-4:-3] == "." and "e" not in text
    return f"{text}0" if has_three_decimals else text.removesuffix(".0")
