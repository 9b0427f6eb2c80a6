"""Header detection, --columns, and the rows that --every counts."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dynamics.errors import InputError


@pytest.mark.parametrize(
    ("first_line", "second_line", "expected_names"),
    [
        ("Operator,Jane", "Day,x (g/L)", None),
        ("Operator,Jane", "step,x (g/L)", None),
        ("Operator,Jane", "Elapsed (h),Conc (mg/L)", None),
        ("Operator,Jane", "t,Na", None),
        ("Strain,wild type", "day,N", None),
        ("Strain,wild type", "min,N", None),
        ("Month,March", "day,dN/dt", None),
        (",Flask one,Flask two", "day,A,B", None),
        ("Day,Prey,Pred", "d,ind,ind", "Day (d),Prey (ind),Pred (ind)"),
        ("Elapsed,x,y", "min,counts,counts", "Elapsed (min),x (counts),y (counts)"),
        ("Depth,x,F", "s,mm,kN", "Depth (s),x (mm),F (kN)"),
        ("t,k", "[h],mol/(L s)", "t (h),k (mol/(L s))"),
    ],
)
def test_header_is_distinguished_from_title_and_unit_row(read_text, first_line, second_line, expected_names):
    table = read_text(
        f"{first_line}\n{second_line}\n" + "".join(f"{t}{',1.5' * second_line.count(',')}\n" for t in range(3))
    )
    assert ",".join([table.time_name, *table.names]) == (expected_names or second_line)


@pytest.mark.parametrize(
    "text", ["0 1\n1 2\n2 3\n", "Trial\n\n0;1\n1;2\n2;3\n", "a,b\n0,1\n1,2\n2,3\n", "t,10\n0,1\n1,2\n2,3\n"]
)
def test_columns_option_sets_names(read_text, text):
    assert_array_equal(read_text(text, columns="t, x").column("x"), [1, 2, 3])


def test_invalid_first_row_is_not_parsed_as_header(read_text):
    with pytest.raises(InputError, match="row 1, column 'x': '<1'"):
        read_text("0,<1\n1,2\n2,3\n3,4\n", columns=["t", "x"]).column("x")


@pytest.mark.parametrize(
    ("text", "columns"),
    [("x\n1\nNA\n3.5\n4", None), ("1\nNA\n3.5\n4\n", "x"), ("x;y\n1;1\nNA;NA\n3,5;1\n4;1", None)],
)
def test_every_counts_row_with_missing_value(read_text, text, columns):
    table = read_text(text, every=0.5, columns=columns)
    assert_array_equal([table.times, table.column("x")], [[0, 0.5, 1, 1.5], [1, np.nan, 3.5, 4]])


def test_every_rejects_empty_row(read_text):
    with pytest.raises(InputError, match="row 5: a row before it is empty"):
        read_text("x\n1\n2\n\n4\n5\n", every=1)
    with pytest.raises(InputError, match="row 3: a row before it is empty"):
        read_text("x,y\n,\n1,1\n2,2\n3,3\n", every=1)
    with pytest.raises(InputError, match="row 4: a row before it is empty"):
        read_text("x,y\nNA,NA\n\n1,1\n2,2\n3,3\n", every=1)


@pytest.mark.parametrize(
    ("head", "columns"),
    [("x\nNA\nNA\n", None), ("NA\nNA\n", "x"), ("Na\n-\n-\n", "x"), ("x\n-\n-\n", None)],
)
@pytest.mark.parametrize("has_two_columns", [False, True])
def test_every_counts_leading_missing_values(read_text, head, columns, has_two_columns):
    lines = f"{head}1\n2\n3".split()
    text = "\n".join(f"{line},{line.replace('x', 'y')}" if has_two_columns else line for line in lines)
    table = read_text(text, every=1, columns="x,y" if columns and has_two_columns else columns)
    assert_array_equal([table.times, table.column("x")], [range(5), [np.nan, np.nan, 1, 2, 3]])
