"""Text encodings, file types and size limits."""

from pathlib import Path

import pytest

from dynamics.errors import InputError
from dynamics.table import read_table
from dynamics.tables import sheet


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", ["µ (°C)", "débit", "Größe", "población", "Q (W/m²)", "x ± sd", "x"])
@pytest.mark.parametrize("row_count", [3, 4, 2000])
def test_supported_encodings_preserve_column_name(read_text, encoding, name, row_count):
    assert read_text(f"t;{name}\r\n" + "".join(f"{t};{t},5\r\n" for t in range(row_count)), encoding).names == (name,)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["α", "Λ", "β (1/d)", "Δx", "CO₂", "€", "温度", "Температура"])
@pytest.mark.parametrize("row_count", [3, 40])
def test_non_latin_column_name_is_preserved(read_text, encoding, name, row_count):
    assert read_text(f"t,{name}\n" + "".join(f"{t},{t}.5\n" for t in range(row_count)), encoding).names == (name,)
    assert read_text(f"{name},t\n" + "".join(f"{t}.5,{t}\n" for t in range(row_count)), encoding).names == (name,)


def test_utf_16_without_byte_order_mark_is_rejected(read_text):
    with pytest.raises(InputError, match="known encoding. Save it as CSV UTF-8"):
        read_text("t,x\n0,1.5\n1,2.25\n2,1200\n", "utf-16-le")


def test_column_name_in_unsupported_code_page_is_rejected(read_text):
    with pytest.raises(InputError, match="not in a known encoding. Save it as CSV UTF-8"):
        read_text("t,Температура,B\n0,8,0\n1,4.5,4\n2,2,6\n", "cp1251")


def test_petab_problem_error_suggests_fit_and_import():
    with pytest.raises(InputError, match="receptor.yaml is a PEtab problem.*ratelaw fit.*ratelaw import"):
        read_table(Path(__file__).parents[3] / "data" / "receptor.yaml")


def test_size_limits_are_enforced(read_text, monkeypatch):
    with pytest.raises(InputError, match="limit of 1,000 columns"):
        read_text("t" + "".join(f",x{index}" for index in range(1001)) + "\n0" + ",1" * 1001)
    monkeypatch.setattr(sheet, "MAX_CELLS", 1500)
    with pytest.raises(InputError, match="limit of 1,500 cells"):
        read_text("t,x,y\n" + "1,2,3\n" * 1000)
    monkeypatch.setattr(sheet, "MAX_ROWS", 500)
    with pytest.raises(InputError, match="limit of 500 rows"):
        read_text("t,x\n" + "1,2\n" * 1000)
