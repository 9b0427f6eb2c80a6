"""`read_table` end to end: equivalent formats, error messages, and measured data sets."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dynamics.errors import InputError
from dynamics.table import read_table
from tests.simulated import REAL_DIRECTORY, requires_real_data

EQUIVALENT_TEXTS = {
    "plain": "t,x\n0,1.5\n1,2.25\n2,1200\n",
    "tabs": "t\tx\n0\t1.5\n1\t2.25\n2\t1200",
    "decimal commas": "t;x\r\n0;1,5\r\n1;2,25\r\n2;1.200\r\n",
    "quoted decimal commas": 't,x\n0,"1,5"\n1,"2,25"\n2,1200\n',
    "thousands": 't,x\n0,1.5\n1,2.25\n2,"1,200"\n',
    "aligned": "   t      x\n   0    1.5\n   1   2.25\n   2   1200\n",
    "numpy": "# t x\n0.0e+00 1.5e+00\n1.0e+00 2.25e+00\n2.0e+00 1.2e+03\n",
    "titles": "Trial 7, by Ann\nTemperature,25\nOperator,Ann\n\nt,x\n0,1.5\n1,2.25\n2,1200\n",
    "comments": "# a, b\nt,x\n0,1.5\n# pump stopped, 3\n1,2.25\n\n,\n2,1200\n",
    "units row": "Time,x\nmin,mol/L\n0,1.5\n1,2.25\n2,1200\n",
    "units and aggregations": "t,x\ns,W/m2\nSmp,Avg\n0,1.5\n1,2.25\n2,1200\n",
    "units and a blank": "t,x,site\n(h),-,\n0,1.5,a\n1,2.25,a\n2,1200,a\n",
    "logger, time unnamed": ",x,y\n,Deg C,Deg C\n,Avg,Avg\n2020-02-28,1.5,0\n2020-02-29,2.25,0\n2020-03-01,1200,0\n",
    "logger with a station": '"TOA5","Roof","CR1000","4711","Std.22","CPU:a.CR1","Daily"\n"TIMESTAMP","RECORD","x"\n'
    '"TS","RN","mV"\n"","","Avg"\n'
    '"2020-02-28 00:00:00",7,1.5\n"2020-02-29 00:00:00",8,2.25\n2020-03-01 00:00:00,9,1200',
    "logger with unknown units": "time,x,y\n,counts,counts\n,Tot,Tot\n0,1.5,0\n1,2.25,0\n2,1200,0\n",
    "logger, unnamed time last": "x,y,\nmV,mV,\n1.5,0,2020-02-28\n2.25,0,2020-02-29\n1200,0,2020-03-01\n",
    "format as the unit": "Time,x\nhh:mm:ss,cells\n0:00:00,1.5\n0:00:01,2.25\n0:00:02,1200\n",
    "date in a title": "Date,2020-03-01\nday,x\n0,1.5\n1,2.25\n2,1200\n",
    "title with a comma": "Trial 7, by Ann Lee\n\nTime (s);x (dry, mg)\n0;1,50\n1;2,25\n2;1200,00\n",
    "names like units": "Operator,Ann,Lee\nt,V,x\n0,5,1.5\n1,4,2.25\n2,3,1200\n",
    "time without a name": ",x\n0,1.5\n1,2.25\n2,1200\n",
    "time like a row counter": ",y,x\n0,5,1.5\n1,3,2.25\n2,4,1200\n",
    "durations": "time,x\n0 days 00:00:00,1.5\n0 days 00:00:01,2.25\n0 days 00:00:02,1200\n",
    "units in names": "Time (min), X [µM]\n0, 1.5\n1, 2.25\n2, 1200\n",
    "footer": "t,x\n0,1.5\n1,2.25\n2,1200\nTotal,1203.75\nSource: our lab\n",
    "repeated header": "t,x\n0,1.5\n1,2.25\nt,x\n2,1200\n",
    "row counter": ",t,x\n0,0,1.5\n1,1,2.25\n2,2,1200\n",
    "empty margin": ",,,\n,t,x,\n,0,1.5,\n,1,2.25,\n,2,1200,\n",
    "notes": 't,x,note\n0,1.5,"cloudy,\nstirred"\n1,2.25,\n2,1200,ok\n',
    "unsorted, time last": "x,time\n1200,2\n1.5,0\n2.25,1\n",
    "unnamed time": "age,x\n0,1.5\n1,2.25\n2,1200\n",
    "long": "t,species,conc\n0,x,1.5\n0,y,3\n1,y,4\n1,x,2.25\n2,x,1200\n",
    "transposed": "t,0,1,2\nx,1.5,2.25,1200\n",
    "iso dates": "date,x\n2020-02-28,1.5\n2020-02-29,2.25\n2020-03-01,1200\n",
    "day first": "date,x\n28/02/2020,1.5\n29/02/2020,2.25\n1/3/2020,1200\n",
    "month first": "date,x\n2/28/20,1.5\n2/29/20,2.25\n3/1/20,1200\n",
    "dotted dates": "Datum;x\n01.03.2020;1,5\n02.03.2020;2,25\n03.03.2020;1200\n",
    "named months": 'when,x\n28 Feb 2020,1.5\n"Feb 29, 2020",2.25\n1-Mar-20,1200\n',
    "YYYYMMDD dates": "date,x\n20200228,1.5\n20200229,2.25\n20200301,1200\n",
    "spreadsheet dates": "date,x\n43889,1.5\n43890,2.25\n43891,1200\n",
    "YYYYMMDD dates and a note": "date,x,note\n20200228,1.5,\n,,refilled\n20200229,2.25,\n20200301,1200,\n",
    "zones": "time,x\n2020-03-28T12:00+01:00,1.5\n2020-03-29T13:00+02:00,2.25\n2020-03-30T11:00Z,1200\n",
    "separate date and time": "Date,Time,x\n2020-02-28,9:30,1.5\n2020-02-29,9:30,2.25\n2020-03-01,9:30,1200\n",
    "clock": "time,x\n0:00:00,1.5\n0:00:01,2.25\n0:00:02,1200\n",
}


@pytest.mark.parametrize("text", EQUIVALENT_TEXTS.values(), ids=EQUIVALENT_TEXTS)
def test_equivalent_formats_give_equal_tables(read_text, text):
    table = read_text(text)
    assert_array_equal(table.times, [0, 1, 2])
    assert_array_equal(table.column("x"), [1.5, 2.25, 1200])
    assert len(table.run_names) == 1


def test_logger_units_are_appended_and_record_number_is_excluded(read_text):
    assert read_text(EQUIVALENT_TEXTS["logger with a station"]).names == ("x (mV)",)
    assert read_text(EQUIVALENT_TEXTS["logger, time unnamed"]).names == ("x (Deg C)", "y (Deg C)")


ERROR_BY_TEXT = {
    "t,x\n0,1\n1,high\n2,3\n": r"table.csv, row 3, column 'x': 'high' is not a number",
    "t,x\n0,<0.1\n1,2\n2,3\n": r"row 2, column 'x': '<0.1'",
    "Title\n\nt,x\n0,1\n\n1,2\n2,3\n3,inf\n": r"row 8, column 'x': 'inf'",
    "t,x\n0,1\n1,2\n2,3\nlater,high\n4,5\n": r"row 5, column 't': 'later' .*Correct it, or delete the row",
    "t,x\n0,1\n1,2\n2,3\n3h,lost\n": r"row 5, column 't': '3h'",
    "t,x\n0,1\n,2\n2,3\n3,4\n": r"row 3: the cell under 't' is blank",
    "t,x\n0,1\n1,2\n": "too few rows",
    "t,x\n0,1\n": "too few rows",
    "": "no rows",
    "0,1\n1,2\n2,3\n": "no header.*--columns",
    "x\n1\n2\n3\n": "--every",
    ",x,y\n0,1,1\n1,2,5\n2,4,3\n": "Choose one with --time: column 1, x",
    "t,x,x\n0,1,1\n1,2,2\n2,3,3\n": "two columns named 'x'",
    "t,x\n0,1\n1,2,5\n2,3\n": "row 3: there are more cells",
    "t x y\n0 1 2\n1   3\n2 3 4\n": "row 3: there are fewer cells",
    "t;x\n0;1.234\n1;2.345\n2;3.456\n": r"row 2, column 'x': '1.234' could be 1.234 or 1234",
    "date,x\n01/02/2020,1\n01/03/2020,2\n01/04/2020,3\n": "day or the month first",
    "date,x\n2020-02-28,1\n2020-02-30,2\n2020-03-01,3\n": "row 3, column 'date': '2020-02-30' is not a date",
    "time,x\n23:00,1\n23:30,2\n0:10,3\n": "past midnight",
    "time,x\n22:00:00,1\n23:00:00,2\n0:00:00,3\n1:00:00,4\n": "row 4.*past midnight",
    "time (s),time (min),x\n0,0,1\n60,1,2\n120,2,3\n": "cannot tell which column is the time",
    "a,x\n3,1\n1,2\n2,3\n": "cannot tell which column is the time.*--every",
    "t,y\n0,1\n1,2\n2,3\n": "no column 'x'",
}


@pytest.mark.parametrize(("text", "message"), ERROR_BY_TEXT.items())
def test_invalid_table_error_states_cause(read_text, text, message):
    with pytest.raises(InputError, match=message):
        read_text(text).column("x")


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*',,,;\t "\n\n\n#', "t", "x", "run", "1", "2,", "3.5,", "2020-01-13", "1:30", "NA"])))
def test_arbitrary_text_parses_or_raises_input_error(tmp_path_factory, tokens):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    path.write_text("t,x\n0,1\n1,2\n" + "".join(tokens))
    try:
        assert np.isfinite(read_table(path).times).all()
    except InputError as error:
        assert "table.csv" in str(error)


@requires_real_data
@pytest.mark.parametrize(
    ("name", "time_name", "row_count", "run_count", "column", "first_value"),
    [
        ("alpha-pinene", "t", 8, 1, "y5", 1.75),
        ("gas-oil", "t", 21, 1, "y1", 1),
        ("italy-civil-protection-2020", "data", 312, 1, "totale_positivi", 221),
        ("italy-johns-hopkins-2020", "Date", 316, 1, "Confirmed", 2),
        ("lynx-hare", "Year", 21, 1, "Hare", 30),
        ("pendulum", "t", 2754, 6, "theta", 1.523163726144009),
        ("school-influenza-1978", "date", 14, 1, "in_bed", 3),
        ("theophylline", "Time", 132, 12, "Dose", 4.02),
    ],
)
def test_published_table_parses_without_options(name, time_name, row_count, run_count, column, first_value):
    table = read_table(REAL_DIRECTORY / f"{name}.csv")
    assert (table.time_name, len(table.times), len(table.run_names)) == (time_name, row_count, run_count)
    assert_allclose(table.column(column)[0], first_value)


@requires_real_data
@pytest.mark.parametrize(
    ("name", "options", "row_count", "run_name", "run_count", "column", "first_value"),
    [
        ("ball-drops.xls#Tennis Ball", {}, 93, "Drop #", 2, "Height", 47.7499431473),
        ("bacteria.txt", {}, 2232, "strain/replicate/conc", 72, "value", 0.013),
        ("antibiotic.txt", {"requested_names": ("value",)}, 2928, "variable", 48, "value", 0.008813525),
        ("antibiotic.txt", {"where": "variable=R_R3_0"}, 61, None, 1, "value", 0.008813525),
        ("wall.csv", {}, 864, None, 1, "Q_in", 10.994),
        ("didinium.txt", {"columns": "t,prey,predator"}, 71, None, 1, "predator", 5.76),
        ("heaters.txt", {}, 599, None, 1, "Temperature 1", 20.83),
        ("friction-drive.csv", {}, 4968, None, 1, "v_est", 0),
        ("phenobarbital.csv", {}, 744, "Subject", 59, "dose", 25),
        ("remifentanil.csv", {}, 2107, "Subject", 65, "Rate", 71.99),
    ],
)
def test_measured_table_has_expected_rows_and_runs(name, options, row_count, run_name, run_count, column, first_value):
    table = read_table(REAL_DIRECTORY / name, **options)
    assert (len(table.times), table.run_name, len(table.run_names)) == (row_count, run_name, run_count)
    assert_allclose(table.column(column)[0], first_value)
