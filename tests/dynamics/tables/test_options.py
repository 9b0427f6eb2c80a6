"""Invalid and inapplicable options raise InputError."""

import pytest

from dynamics.errors import InputError
from dynamics.table import read_table
from dynamics.tables.selection import read_columns
from tests.dynamics.tables.frames import (
    build_factorial_design,
)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "flask"}, "a column and a value"),
        ({"where": {"flask": []}}, "a column and a value"),
        ({"time": 1}, "no column '1'"),
        ({"where": "flsk=a"}, "Did you mean 'flask'"),
        ({"where": "flask=z"}, "no row with 'z' under 'flask'. It holds a, b"),
        ({"since": 99}, "no rows with times from 99"),
        ({"untill": 9}, "no option 'untill'.*since, until"),
        ({"since": "2020-01-01"}, "give a number"),
        ({"every": 0}, "positive number"),
        ({"every": 1}, "has its times in 't'"),
        ({"columns": "t,x"}, "3 columns, but --columns names 2"),
        ({"columns": "t,x,x"}, "two columns named 'x'"),
    ],
)
def test_invalid_option_error_states_fix(options, message):
    with pytest.raises(InputError, match=message):
        read_table(build_factorial_design(flask="ab"), **options)


def test_inapplicable_options_are_rejected():
    with pytest.raises(InputError, match="read already"):
        read_table(read_table(build_factorial_design(flask="ab")), since=3)
    with pytest.raises(InputError, match="--time"):
        read_columns(build_factorial_design(flask="ab"), since=3)
