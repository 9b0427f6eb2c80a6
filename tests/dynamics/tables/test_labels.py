"""Run labels: variants, sparse labels, and labels that resemble numbers or missing values."""

import pytest

from dynamics.errors import InputError
from dynamics.table import read_table
from tests.dynamics.tables.frames import (
    build_factorial_design,
)


def test_label_variants_merge_unless_they_share_a_time(read_text):
    assert read_text("run,t,x\nLow.,0,1\nlow,1,2\nlow,2,3\nhi,0,1\nhi,1,2\nhi,2,3").run_names == ("low", "hi")
    rows = "".join(f"{t},{name},1\n" for t in range(3) for name in ("S", "s", "prey" if t else "Prey"))
    assert read_text(f"t,species,value\n{rows}").names == ("S", "s", "prey")


@pytest.mark.parametrize("labels", [("1.1", "1.10"), ("None", "drug"), ("NA", "ZA")])
def test_run_labels_are_not_parsed_as_numbers_or_missing(read_text, labels):
    rows = [f"{label},{t},{t + 0.5}" for label in labels for t in range(4)]
    assert read_text("\n".join(["run,t,x", *rows])).run_names == labels


def test_na_below_sparse_label_is_forward_filled(read_text):
    rows = [f"{'NA' if t else label},{t},{t + 0.5}" for label in "AB" for t in range(4)]
    assert read_text("\n".join(["run,t,x", *rows])).run_names == ("A", "B")


def test_sparse_labels_are_preserved_by_row_selection():
    frame = build_factorial_design(strain="TD", conc=[1, 2])
    frame = frame.assign(strain=frame.strain.where(frame.index % 40 == 0), conc=frame.conc.where(frame.t == 0))
    assert read_table(frame, since=3).run_names == ("T/1", "T/2", "D/1", "D/2")


def test_missing_run_label_is_rejected():
    frame = build_factorial_design(flask="ab")
    frame.loc[4, "flask"] = None
    with pytest.raises(InputError, match="row 5: the cell under 'flask' is blank"):
        read_table(frame)


@pytest.mark.parametrize("character", ["\0", "\u200b", "\ufeff"], ids=["NUL", "zero-width space", "byte-order mark"])
def test_invisible_character_does_not_split_run_or_prevent_name_lookup(read_text, character):
    table = read_text(f"run,t,x (mM){character}\nlow{character},0,1\nlow,1,2\nlow,2,3\nhigh,0,4\nhigh,1,5\nhigh,2,6\n")
    assert table.run_names == ("low", "high")
    assert table.column("x").tolist() == [1, 2, 3, 4, 5, 6]
