"""Find workbook formulas that have no saved value. calamine reads these as blank, or as a placeholder 0."""

from __future__ import annotations

import io
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.etree import ElementTree

_XLSX_FORMULA = re.compile(
    rb"<(?:\w+:)?c(?P<attributes>(?:\s[^>]*+)?)>\s*+<(?:\w+:)?f\b[^<]*+(?:</(?:\w+:)?f>)?\s*+"
    rb"(?P<value><(?:\w+:)?v\s*/>|<(?:\w+:)?v>(?P<zero>0?)</(?:\w+:)?v>)?\s*+</(?:\w+:)?c>"
)

_ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_ODS_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
_ODS_CALC_TYPE = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}value-type"
_ODS_VALUE_ATTRIBUTES = [
    _ODS_OFFICE + name for name in ("value", "date-value", "time-value", "boolean-value", "string-value")
]

# Record types and fields of [MS-XLS]
_BOF, _BOUND_SHEET, _FORMULA, _RECALC_ID = 0x0809, 0x0085, 0x0006, 0x01C1
_WORKBOOK_BOF = re.compile(rb"\x09\x08[\x08\x10]\x00\x00[\x05\x06]\x05\x00")
_EMPTY_TEXT_RESULT = re.compile(rb"\x03.{5}\xff\xff", re.DOTALL)
_CALCULATE_ON_LOAD = 0x0002


@dataclass
class FormulaCells:
    """The formulas of one sheet that calamine misreads."""

    first_unsaved_address: str | None = None  # an address such as B5
    errors: dict[tuple[int, int], str] = field(default_factory=dict)  # text such as #DIV/0!, by row and column index


def scan_xlsx_sheet(xml: bytes, is_uncalculated: bool) -> FormulaCells:
    """Return the formulas in the `xml` of one .xlsx worksheet.

    `is_uncalculated` is true if the workbook requests calculation on load, in which case a saved 0 is a placeholder.
    """
    for cell in _XLSX_FORMULA.finditer(xml):
        is_empty_text = cell["value"] and b't="str"' in cell["attributes"]
        if not is_empty_text and (is_uncalculated or not cell["zero"]):
            address = re.search(rb'\br="(\w+)"', cell["attributes"])
            return FormulaCells(address[1].decode() if address else "?")
    return FormulaCells()


def scan_ods(xml: bytes) -> dict[str, FormulaCells]:
    """Return the formulas of each sheet in an OpenDocument content.xml, by sheet name."""
    sheets, sheet, row_index = {}, FormulaCells(), 0
    for _, element in ElementTree.iterparse(io.BytesIO(xml)):
        if element.tag == f"{_ODS_TABLE}table":
            sheets[element.get(f"{_ODS_TABLE}name", "")] = sheet
            sheet, row_index = FormulaCells(), 0
        elif element.tag == f"{_ODS_TABLE}table-row":
            column_index = 0
            for cell in element:
                if cell.get(_ODS_CALC_TYPE) == "error":
                    sheet.errors[row_index, column_index] = cell.findtext("{*}p") or "#VALUE!"
                elif sheet.first_unsaved_address is None and _is_unsaved_ods_formula(cell):
                    sheet.first_unsaved_address = _format_address(row_index, column_index)
                column_index += int(cell.get(f"{_ODS_TABLE}number-columns-repeated", 1))
            row_index += int(element.get(f"{_ODS_TABLE}number-rows-repeated", 1))
            element.clear()
    return sheets


def _is_unsaved_ods_formula(cell: ElementTree.Element) -> bool:
    if f"{_ODS_TABLE}formula" not in cell.attrib or any(name in cell.attrib for name in _ODS_VALUE_ATTRIBUTES):
        return False
    value_type, paragraph = cell.get(f"{_ODS_OFFICE}value-type"), cell.find("{*}p")
    if paragraph is None:
        return True
    is_empty_text = value_type is None and not "".join(paragraph.itertext())  # as LibreOffice saves =""
    return not is_empty_text and value_type != "string"


def scan_xls(content: bytes, sheet_names: list[str]) -> dict[str, FormulaCells]:
    """Return the formulas of each sheet in a BIFF workbook, by sheet name.

    The format has no way to omit a result, so libraries write empty text, or 0 with a flag. These are placeholders if
    no formula has any other result, and no spreadsheet program has left its RecalcId record.
    """
    stream_match = _WORKBOOK_BOF.search(content)
    if stream_match is None:
        return {}
    name_by_offset: dict[int, str] = {}
    sheets: dict[str, FormulaCells] = {}
    remaining_names, sheet_name = iter(sheet_names), ""
    for offset, record_type, data in _iterate_records(content[stream_match.start() :]):
        if record_type == _RECALC_ID:
            return {}
        if record_type == _BOUND_SHEET:
            name_by_offset[int.from_bytes(data[:4], "little")] = next(remaining_names, "")
        elif record_type == _BOF:
            sheet_name = name_by_offset.get(offset, sheet_name)
        elif record_type == _FORMULA and len(data) >= 16:
            row_index, column_index, result, flags = struct.unpack_from("<HH2x8sH", data)
            is_flagged_zero = not any(result) and flags & _CALCULATE_ON_LOAD
            if not (is_flagged_zero or _EMPTY_TEXT_RESULT.fullmatch(result)):
                return {}
            sheets.setdefault(sheet_name, FormulaCells(_format_address(row_index, column_index)))
    return sheets


def _iterate_records(stream: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yield each record's offset, type and data. Libraries write the stream in consecutive sectors, then padding."""
    offset = 0
    while offset + 4 <= len(stream):
        record_type, size = struct.unpack_from("<HH", stream, offset)
        if record_type == 0:
            return
        yield offset, record_type, stream[offset + 4 : offset + 4 + size]
        offset += 4 + size


def _format_address(row_index: int, column_index: int) -> str:
    """Return the A1-style address of a cell, from its 0-based indices."""
    letters, remainder = "", column_index + 1
    while remainder:
        remainder, letter = divmod(remainder - 1, 26)
        letters = chr(ord("A") + letter) + letters
    return f"{letters}{row_index + 1}"
