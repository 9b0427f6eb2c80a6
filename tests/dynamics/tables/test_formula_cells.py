"""A formula with no saved value is an error in every workbook format."""

import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dynamics.errors import InputError
from dynamics.table import read_table
from dynamics.tables.formula_cells import scan_xlsx_sheet

UNSAVED_ODS = Path(__file__).parents[2] / "faults" / "unsaved-formulas" / "data.ods"
EMPTY_TEXT = b"\x03\0\0\0\0\0\xff\xff"


def write_ods(path, last_cell):
    """Write three rows of numbers, two empty rows, and a row whose second cell has the XML `last_cell`."""
    number = '<table:table-cell office:value-type="float" office:value="{}"/>'.format
    text = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'.format
    row = "<table:table-row>{}{}</table:table-row>".format
    rows = [row(text("t"), text("x")), *(row(number(t), number(t + 1)) for t in range(3))]
    rows.append('<table:table-row table:number-rows-repeated="2"><table:table-cell/></table:table-row>')
    rows.append(row(number(3), f'<table:table-cell table:formula="of:=[.B4]" {last_cell}</table:table-cell>'))
    with zipfile.ZipFile(UNSAVED_ODS) as template, zipfile.ZipFile(path, "w") as archive:
        head = template.read("content.xml").decode().partition("<table:table-row>")[0]
        namespace = 'xmlns:calcext="urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0" xmlns:table='
        tail = "</table:table></office:spreadsheet></office:body></office:document-content>"
        for name in set(template.namelist()) - {"content.xml"}:
            archive.writestr(name, template.read(name))
        archive.writestr("content.xml", head.replace("xmlns:table=", namespace) + "".join(rows) + tail)
    return path


def pack_record(record_type, data=b""):
    return struct.pack("<HH", record_type, len(data)) + data


def write_xls(path, results, flags=0, has_recalc_id=False):
    """Write BIFF8 with times in column A, and in column B three numbers and then formulas with these `results`."""
    cells = [
        pack_record(0x0204, struct.pack("<4HB", 0, index, 0, 1, 0) + name) for index, name in [(0, b"t"), (1, b"x")]
    ]
    for row, result in enumerate([None, None, None, *results], 1):
        cells.append(pack_record(0x0203, struct.pack("<3Hd", row, 0, 0, row)))
        if result is None:
            cells.append(pack_record(0x0203, struct.pack("<3Hd", row, 1, 0, 10 * row)))
        else:
            cells.append(pack_record(0x0006, struct.pack("<3H8sHIHBH", row, 1, 0, result, flags, 0, 3, 0x1E, 1)))
    bof, eof = (lambda kind: pack_record(0x0809, struct.pack("<HH12x", 0x0600, kind))), pack_record(0x000A)
    head = bof(0x0005) + (pack_record(0x01C1, bytes(8)) if has_recalc_id else b"")
    sheet_entry = pack_record(0x0085, struct.pack("<IHBB", len(head) + 20, 0, 4, 0) + b"data")
    stream = (head + sheet_entry + eof + bof(0x0010) + b"".join(cells) + eof).ljust(4096, b"\0")

    # A compound file: the stream in sectors 0 to 7, the allocation table in 8, and the directory in 9
    end_of_chain, unallocated = -2, -1
    header = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + struct.pack("<16x5H10x", 0x3E, 3, 0xFFFE, 9, 6)
    header += struct.pack("<9i", 1, 9, 0, 4096, end_of_chain, 0, end_of_chain, 0, 8)
    allocation = struct.pack("<10i", *range(1, 8), end_of_chain, -3, end_of_chain)
    directory = b""
    for name, kind, child, start, size in [
        ("Root Entry", 5, 1, end_of_chain, 0),
        ("Workbook", 2, unallocated, 0, 4096),
    ]:
        fields = name.encode("utf-16-le"), 2 * len(name) + 2, kind, 1, unallocated, unallocated, child, start, size
        directory += struct.pack("<64sHBB3i36xiQ", *fields)
    path.write_bytes(header.ljust(512, b"\xff") + stream + allocation.ljust(512, b"\xff") + directory.ljust(512, b"\0"))
    return path


def test_ods_with_unsaved_formulas_is_rejected():
    with pytest.raises(InputError, match="sheet 'S', cell B8: the formula has no saved value"):
        read_table(UNSAVED_ODS)


@pytest.mark.parametrize("cell", ['office:value-type="float">', "><text:p>=B4</text:p>"])
def test_ods_formula_without_value_attribute_is_rejected(tmp_path, cell):
    with pytest.raises(InputError, match="cell B7: the formula has no saved value"):
        read_table(write_ods(tmp_path / "data.ods", cell))


@pytest.mark.parametrize(
    ("cell", "expected"), [('office:value-type="float" office:value="0">', 0), ("><text:p/>", np.nan)]
)
def test_ods_formula_with_saved_value_is_read(tmp_path, cell, expected):
    assert_array_equal(read_table(write_ods(tmp_path / "data.ods", cell)).column("x"), [1, 2, 3, expected])


@pytest.mark.parametrize("value", ['"string" office:string-value=""', '"float" office:value="0"'])
def test_ods_error_is_not_blank_or_zero(tmp_path, value):
    cell = f'office:value-type={value} calcext:value-type="error"><text:p>#DIV/0!</text:p>'
    with pytest.raises(InputError, match="row 7, column 'x': '#DIV/0!' is not a number"):
        read_table(write_ods(tmp_path / "data.ods", cell)).column("x")


@pytest.mark.parametrize(("result", "flags"), [(EMPTY_TEXT, 0), (bytes(8), 2)], ids=["empty text", "zero"])
def test_xls_with_placeholder_results_is_rejected(tmp_path, result, flags):
    with pytest.raises(InputError, match="sheet 'data', cell B5: the formula has no saved value"):
        read_table(write_xls(tmp_path / "data.xls", [result, result], flags))


def test_calculated_xls_may_have_empty_or_zero_results(tmp_path):
    path = write_xls(tmp_path / "data.xls", [EMPTY_TEXT, struct.pack("<d", 2.5)])
    assert_array_equal(read_table(path).column("x"), [10, 20, 30, np.nan, 2.5])
    path = write_xls(tmp_path / "data.xls", [bytes(8)], flags=2, has_recalc_id=True)
    assert_array_equal(read_table(path).column("x"), [10, 20, 30, 0])


@pytest.mark.parametrize(
    ("xml", "expected"),
    [
        ('<x:c r="B5"><x:f>A1</x:f></x:c>', "B5"),
        ('<c r="B5">\n  <f t="shared" si="0"/>\n  <v></v>\n</c>', "B5"),
        ('<c r="B5" t="str"><f>A1</f></c>', "B5"),
        ('<c r="B5" t="str"><f>""</f><v/></c>', None),
        ('<c r="A5"/><c r="B5"><f>A1</f><v>0.5</v></c>', None),
    ],
)
def test_xlsx_scan_finds_unsaved_formula_in_xml_variants(xml, expected):
    assert scan_xlsx_sheet(xml.encode(), is_uncalculated=True).first_unsaved_address == expected
