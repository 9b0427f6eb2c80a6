"""Dose records follow the definitions of NONMEM, Monolix and rxode2. States are compared with closed forms."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from dynamics.errors import InputError
from dynamics.models.file import load_model
from dynamics.models.problem import Problem, read_model_table
from dynamics.models.reporting import list_reporting_notes
from dynamics.shooting.adaptive import SensitivityIntegrator
from tests.simulated import REAL_DIRECTORY, requires_real_data

K = 0.1


def parse_rows(text):
    """Return a DataFrame of text cells. Rows end with a semicolon, and cells are separated by commas."""
    return pd.read_csv(io.StringIO(text.replace("; ", "\n")), dtype=str)


def build_problem(data, dose=None, observed="DV", sections=None, **options):
    document = {
        "equations": {"A": "-k*A"},
        "parameters": {"k": {}},
        "initial": {"A": 0},
        "observe": {"A": observed},
        "doses": [{"state": "A", "column": "AMT", **(dose or {})}],
        **(sections or {}),
    }
    data = parse_rows(data) if isinstance(data, str) else data
    return Problem.from_table(*read_model_table(load_model(document), data, min_time_count=1, **options))


def predict_samples(problem, k=K, **values):
    """Return the state A at the measured rows."""
    integrator = SensitivityIntegrator(problem, [], {})
    parameters = np.array([[{"k": k, **values}[name] for name in integrator.names]] * len(problem.runs), float)
    return integrator.integrate(parameters, None, 1e-10)[~np.isnan(problem.data[:, 0]), 0, 0]


def compute_bolus(times, dose_times, amount):
    elapsed = np.subtract.outer(times, dose_times)
    return (amount * np.exp(-K * elapsed) * (elapsed > 1e-9)).sum(axis=1)


def compute_infusion(times, start_times, rate, duration):
    elapsed = np.subtract.outer(times, start_times).clip(min=0)
    infused = elapsed.clip(max=duration)
    return (rate / K * (1 - np.exp(-K * infused)) * np.exp(-K * (elapsed - infused))).sum(axis=1)


@pytest.mark.parametrize(
    "header",
    ["ID,TIME,AMT,ADDL,II,DV", "id,time,dose,addl,tau,conc", "Subject,Time (h),Given (mg),Additional doses,II (h),y"],
)
def test_repeated_doses_do_not_depend_on_column_names(header):
    names = header.split(",")
    problem = build_problem(f"{header}; 1,0,50,2,8,0; 1,5,,,,1; 1,20,,,,1", {"column": names[2]}, names[-1])
    assert_allclose(predict_samples(problem), compute_bolus([5, 20], [0, 8, 16], 50), rtol=1e-7)


@pytest.mark.parametrize(("first", "interval", "trough"), [(0.1, 0.7, 0.8), (0.3, 0.1, 0.4), (8.02, 24, 32.02)])
def test_repeated_dose_follows_trough_sample_despite_rounding(first, interval, trough):
    data = f"ID,TIME,AMT,ADDL,II,DV; 1,{first},10,1,{interval},; 1,{trough},,,,1; 1,40,,,,1"
    expected = compute_bolus([trough, 40], [first, trough], 10)
    assert_allclose(predict_samples(build_problem(data)), expected, rtol=1e-7)
    expected[0] += 10
    assert_allclose(predict_samples(build_problem(data, {"sampled": "after"})), expected, rtol=1e-7)


@pytest.mark.parametrize("timing", [("TINF", 2), ("RATE", 5), ("DUR (min)", 120), ("Rate (mg/day)", 120)])
@pytest.mark.parametrize(
    ("name", "times", "units_per_hour"),
    [
        ("TIME", ["8:00", "9:00", "21:30"], 60),
        ("TIME", ["8:00:00", "9:00:00", "21:30:00"], 3600),
        ("TIME", ["2026-01-05 08:00", "2026-01-05 09:00", "2026-01-05 21:30"], 1 / 24),
        ("TIME (h)", [8, 9, 21.5], 1),
    ],
)
def test_intervals_rates_and_durations_are_converted_to_table_time(name, times, units_per_hour, timing):
    data = f"ID,{name},AMT,{timing[0]},ADDL,II,DV; 1,{times[0]},10,{timing[1]},1,12,"
    data += f"; 1,{times[1]},,,,,1; 1,{times[2]},,,,,1"
    predicted = predict_samples(build_problem(data), k=K / units_per_hour)
    assert_allclose(predicted, compute_infusion([1, 13.5], [0, 12], 5, 2), rtol=1e-7)


def test_interval_requires_unit_if_dates_have_no_time_of_day():
    rows = "; 1,2026-01-05,10,1,7,; 1,2026-01-06,,,,1; 1,2026-01-20,,,,1"
    with pytest.raises(InputError, match="'II' could count hours or days"):
        build_problem("ID,TIME,AMT,ADDL,II,DV" + rows)
    predicted = predict_samples(build_problem("ID,TIME,AMT,ADDL,II (days),DV" + rows))
    assert_allclose(predicted, compute_bolus([1, 15], [0, 7], 10), rtol=1e-7)


@pytest.mark.parametrize(
    ("columns", "cells", "dose"),
    [
        ("dur", "4", {}),
        ("Infusion duration", "4", {}),
        ("RATE,DUR", "-2,4", {}),
        ("RATE,TINF", "3,4", {}),
        ("RATE", "-2", {"duration": 4}),
        ("pump", "3", {"rate": "pump"}),
    ],
)
def test_infusion_columns_are_read(columns, cells, dose):
    blanks = "," * columns.count(",")
    data = f"ID,TIME,mg,{columns},DV; 1,0,12,{cells},; 1,1,,{blanks},1; 1,9,,{blanks},1"
    predicted = predict_samples(build_problem(data, {"column": "mg", **dose}))
    assert_allclose(predicted, compute_infusion([1, 9], [0], 3, 4), rtol=1e-7)


def test_administration_id_selects_dose_entry():
    doses = [{"state": "A", "column": "AMT", "adm": 1}, {"state": "A", "column": "AMT", "adm": 2, "factor": 0.5}]
    data = "ID,TIME,AMT,ADM,DV; 1,0,10,1,; 1,0,10,2,; 1,3,,,1"
    assert_allclose(predict_samples(build_problem(data, sections={"doses": doses})), compute_bolus([3], [0], 15))
    with pytest.raises(InputError, match="names this row's ADM"):
        build_problem(data, sections={"doses": doses[:1]})


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("ss", "1 0 0 0"),
        ("evid", "1 4 0 0"),
        ("Cmt", "1 1 -1 -1"),
        ("CMT", "depot depot central central"),
        ("CMT", "1 2 2 2"),
        ("ADM", "1 2 . ."),
        ("YTYPE", ". . 1 2"),
        ("dvid", "cp cp cp pca"),
        ("cens", "0 0 0 1"),
        ("BLQ", "0 0 0 1"),
        ("BQL", "N N N Y"),
        ("LIMIT", ". . . 0"),
        ("RATE", "-1 0 0 0"),
        ("DUR", "-2 0 0 0"),
        ("duration", "3 3 3 3"),
        ("addl", "2 0 0 0"),
        ("L2", "0 0 1 1"),
        ("MRG_", "0 0 1 0"),
        ("IGNORE", "0 0 1 0"),
    ],
)
def test_unsupported_item_is_rejected_by_name(column, cells):
    frame = parse_rows("ID,TIME,dose,y; 1,0,5,; 1,1,6,; 1,2,,3; 1,3,,2").assign(**{column: cells.split()})
    with pytest.raises(InputError, match=rf"\b{column}\b"):
        build_problem(frame, {"column": "dose"}, "y/2")


@pytest.mark.parametrize(
    ("data", "dose", "message"),
    [
        ("ID,TIME,AMT,RATE,TINF,DV; 1,0,10,5,4,; 1,1,,,,1", {}, "TINF contradicts"),
        ("ID,TIME,AMT,RATE,DV; 1,0,10,5,; 1,1,,,1", {"duration": 1}, "RATE contradicts"),
        ("ID,TIME,AMT,DUR,TINF,DV; 1,0,10,5,4,; 1,1,,,,1", {}, "'DUR' and 'TINF' both mean"),
        ("TIME,AMT,DV; 0,10,; 0,10,; 1,,1", {}, "listed twice"),
        ("ID,TIME,AMT,DV; 1,0,10,; 1,0,10,; 1,1,,1; 1,1,,2", {}, "listed twice"),
        ("ID,TIME,AMT,mg,DV; 1,0,10,10,; 1,1,5,,; 1,2,,,1", {"column": "mg"}, "takes this row's AMT"),
        ("ID,TIME,AMT,DV; 1,0,10,; 1,1,,4; 1,2,10,3", {}, "dose row has a value under DV"),
        ("ID,DATE,TIME,AMT,DV; 1,1,8:00,10,; 1,1,9:00,,1; 1,2,10:00,,1", {}, "'DATE' changes"),
        ("ID,DAY,TIME,AMT,DV; 1,1,0,10,; 1,1,2,,1; 1,2,0,10,; 1,2,2,,1", {}, "'DAY' changes"),
        ("ID,TIME,AMT,DV; 1,0,10,; 1,1,,1; C2,0,10,; C2,1,,1", {}, "'C2' under 'ID' could be a label"),
    ],
)
def test_contradictory_or_ambiguous_records_are_rejected(data, dose, message):
    with pytest.raises(InputError, match=message):
        build_problem(data, dose)


def test_table_without_dose_records_keeps_ordinary_columns():
    frame = pd.DataFrame({"t": range(4), "C": 1.0, "rate": 2.0, "dV": 3.0, "limit": 4, "compartment": list("abcd")})
    frame = frame.assign(SS=[1, 2, 3, 4], MDV=[0.5, 1.5, 2.5, 3.5], ID=7)
    model = load_model({"equations": {"C": "-k*C", "rate": "-rate", "dV": "-dV"}, "parameters": {"k": {}}})
    assert_allclose(Problem.from_table(*read_model_table(model, frame)).data, np.tile([1, 2, 3], (4, 1)))


def test_columns_that_model_uses_are_not_data_items():
    data = "TIME,AMT,C,rate,SS; 0,10,,2,; 1,,4,2,1; 2,,3,2,2"
    sections = {"equations": {"A": "rate - k*A", "SS": "-SS"}, "inputs": {"rate": {}}, "initial": {"A": 0, "SS": 1}}
    predicted = predict_samples(build_problem(data, observed="C", sections=sections))
    assert_allclose(predicted, compute_bolus([1, 2], [0], 10) + compute_infusion([1, 2], [0], 2, 9), rtol=1e-7)


@pytest.mark.parametrize(
    "text",
    [
        "ID,TIME,AMT,DV\n1,0,10,.\nC1,0.5,99,.\n1,1,.,4\nC1,1.5,.,99\n1,2,.,3",
        "ID,TIME,AMT,DV\n#3,0,99,.\n#3,1,.,99\n1,0,10,.\n1,1,.,4\n1,2,.,3",
        "C,ID,TIME,AMT,DV\n.,1,0,10,.\nC,1,0.5,99,.\n.,1,1,.,4\n.,1,2,.,3\nC,1,3,.,99",
        "TIME,AMT,DV\n0,10,.\n1,.,4\nC1.5,.,99\n2,.,3",
    ],
)
def test_comment_rows_are_excluded(tmp_path, text):
    (tmp_path / "data.csv").write_text(text)
    problem = build_problem(tmp_path / "data.csv")
    assert_allclose(predict_samples(problem), compute_bolus([1, 2], [0], 10), rtol=1e-7)
    assert "commented out" in problem.table.steps[0]


@pytest.mark.parametrize("labels", [("B1", "C1"), ("#1", "#2")])
def test_text_labels_are_not_comments(labels):
    data = "ID,TIME,AMT,DV; {0},0,10,; {0},1,,4; {1},0,10,; {1},1,,4".format(*labels)
    assert build_problem(data).table.run_names == labels


@pytest.mark.parametrize(
    ("cells", "observed", "expected"),
    [
        ("0 4 0 3", "conc", [np.nan, 4, np.nan, 3]),
        ("0 4 0 3", "conc + WT", [np.nan, 74, np.nan, 73]),
        ("-99 4 -99 3", "conc*2", [np.nan, 8, np.nan, 6]),
        ("0 4 2 0", "conc + WT", [np.nan, 74, 72, 70]),
    ],
)
def test_placeholders_in_dose_rows_are_not_measurements(cells, observed, expected):
    frame = parse_rows("ID,TIME,dose,WT; 1,0,5,70; 1,1,0,70; 1,2,5,70; 1,3,0,70").assign(conc=cells.split())
    assert_allclose(build_problem(frame, {"column": "dose"}, observed).data[:, 0], expected)


def test_formula_of_columns_keeps_order_of_dose_and_sample():
    data = "ID,TIME,AMT,DV; 1,0,10,0; 1,2,5,0; 1,2,0,1; 1,3,0,1"
    predicted = predict_samples(build_problem(data, observed="DV/1000"))
    assert_allclose(predicted[0], compute_bolus([2], [0], 10)[0] + 5, rtol=1e-7)


FIRST_OCCASION = ["0,10,", "1,,1", "4,,1"]
SECOND_OCCASION = ["0,20,", "2,,1", "5,,1"]


def build_blocks(header, *blocks):
    return "; ".join([f"{header},TIME,mg,y", *(f"{label},{row}" for label, rows in blocks for row in rows)])


@pytest.mark.parametrize(
    ("header", "labels", "run_names"),
    [
        ("ID,OCC", ("1,1", "1,2"), ("1/1", "1/2")),
        ("id,period", ("1,1", "1,2"), ("1/1", "1/2")),
        ("Subject,Treatment", ("1,A", "1,B"), ("1/A", "1/B")),
        ("TRIAL,ID", ("1,1", "1,2"), ("1/1", "1/2")),
        ("TRIAL,ID", ("1,1", "2,1"), ("1", "2")),
    ],
)
@pytest.mark.parametrize("is_sorted_by_time", [False, True])
def test_labelled_occasions_are_separate_runs(header, labels, run_names, is_sorted_by_time):
    frame = parse_rows(build_blocks(header, (labels[0], FIRST_OCCASION), (labels[1], SECOND_OCCASION)))
    problem = build_problem(frame.sort_values("TIME") if is_sorted_by_time else frame, {"column": "mg"}, "y")
    assert problem.table.run_names == run_names
    expected = np.r_[compute_bolus([1, 4], [0], 10), compute_bolus([2, 5], [0], 20)]
    assert_allclose(predict_samples(problem), expected, rtol=1e-7)


@pytest.mark.parametrize("options", [{}, {"run": "ID"}])
def test_reused_id_is_separate_run(options):
    data = build_blocks("ID", (1, FIRST_OCCASION), (2, FIRST_OCCASION), (1, SECOND_OCCASION), (1, FIRST_OCCASION))
    problem = build_problem(data, {"column": "mg"}, "y", **options)
    assert problem.table.run_names == ("1", "2", "1 (2)", "1 (3)")
    assert_allclose(predict_samples(problem)[4:6], compute_bolus([2, 5], [0], 20), rtol=1e-7)


@pytest.mark.parametrize("later_rows", [["24,10,", "25,,1"], ["1,,2", "4,,2"], ["0.5,10,", "1.1,,1", "3.9,,1"]])
def test_ambiguous_reuse_of_id_is_rejected_until_run_is_given(later_rows):
    data = build_blocks("ID", (1, FIRST_OCCASION), (2, FIRST_OCCASION), (1, later_rows))
    with pytest.raises(InputError, match='row 7: this ID already has.*--run "ID"'):
        build_problem(data, {"column": "mg"}, "y")
    assert build_problem(data, {"column": "mg"}, "y", run="ID").table.run_names == ("1", "2")


@pytest.mark.parametrize(
    "data",
    [
        build_blocks(
            "ID,OCC",
            ("1,1", FIRST_OCCASION),
            ("2,1", FIRST_OCCASION),
            ("1,2", ["4,10,", "6,,1"]),
            ("2,2", ["9,10,", "10,,1"]),
        ),
        build_blocks(
            "ID", (1, ["0,10,", "3,10,"]), (2, FIRST_OCCASION[:1]), (1, FIRST_OCCASION[1:]), (2, FIRST_OCCASION[1:])
        ),
        build_blocks("ID", (1, ["0,10,", "4,,1", "1,,1", "13,,1", "12,10,", "14,,1"]), (2, FIRST_OCCASION)),
        build_blocks(
            "ID", (1, ["24,,1", "24,10,", "13,,1", "12,,1", "12,10,", "1,,1", "0,10,"]), (2, FIRST_OCCASION[::-1])
        ),
    ],
    ids=["occasions with continuous time", "doses listed first", "unsorted rows", "newest first"],
)
def test_continuing_subject_stays_one_run(data):
    assert build_problem(data, {"column": "mg"}, "y").table.run_names == ("1", "2")


def test_occasion_that_resets_time_to_other_dose_time_is_separate_run():
    data = build_blocks("ID,OCC", ("1,1", ["8,10,", "9,,1"]), ("1,2", FIRST_OCCASION))
    assert build_problem(data, {"column": "mg"}, "y").table.run_names == ("1/1", "1/2")


def test_overlapping_occasions_are_never_pooled_silently():
    data = build_blocks(
        "ID,OCC", ("1,1", FIRST_OCCASION), ("1,2", ["24,10,"]), ("1,1", ["24.1,,1"]), ("1,2", ["25,,1"])
    )
    with pytest.raises(InputError, match="occasions under 'OCC' overlap"):
        build_problem(data, {"column": "mg"}, "y")
    assert build_problem(data, {"column": "mg"}, "y", run="ID").table.run_names == ("1",)
    frame = parse_rows(build_blocks("ID,OCC", ("1,1", FIRST_OCCASION), ("1,2", SECOND_OCCASION))).sort_values("TIME")
    with pytest.raises(InputError, match="occasions under 'OCC' overlap"):
        build_problem(frame, {"column": "mg"}, "y", run="ID")


def test_id_that_numbers_rows_does_not_label_runs():
    assert build_problem("ID,TIME,AMT,DV; 1,0,10,; 2,1,,4; 3,2,,3").table.run_names == ("1",)


def test_column_that_separates_samples_from_doses_is_rejected():
    data = build_blocks("ID,replicate", ("1,1", FIRST_OCCASION), ("1,2", FIRST_OCCASION[1:]))
    with pytest.raises(InputError, match="'replicate' separates some rows"):
        build_problem(data, {"column": "mg"}, "y")


TIMES = np.array([1.0, 2.5, 3.5, 5, 7, 9, 14, 20])


def build_infusion_rows(column, value):
    samples = "; ".join(f"1,{time},,,,,1" for time in TIMES)
    return f"ID,TIME,AMT,{column},ADDL,II,DV; 1,0,12,{value},5,3,; {samples}"


@pytest.mark.parametrize("factor", [0.4, 1.9])
@pytest.mark.parametrize("kind", ["literal", "known", "unknown"])
def test_factor_scales_duration_of_infusion_with_given_rate(kind, factor):
    parameters = {"k": {}} | {"literal": {}, "known": {"F": factor}, "unknown": {"F": {"min": 0}}}[kind]
    dose, sections = {"factor": factor if kind == "literal" else "F"}, {"parameters": parameters}
    for column, value, rate, duration in (("RATE", 6, 6, 2 * factor), ("TINF", 2, 6 * factor, 2)):
        problem = build_problem(build_infusion_rows(column, value), dose, sections=sections)
        expected = compute_infusion(TIMES, 3.0 * np.arange(6), rate, duration)
        assert_allclose(predict_samples(problem, F=factor), expected, rtol=1e-7)


@pytest.mark.parametrize("factor", [0.4, "F"])
def test_factor_scales_duration_of_infusion_at_model_times(factor):
    doses = [{"state": "A", "at": [0, 6], "amount": 12, "rate": 3, "factor": factor}]
    sections = {"doses": doses, "parameters": {"k": {}, "F": 0.4}, "initial": {"t": 0, "A": 0}}
    problem = build_problem(pd.DataFrame({"t": TIMES, "DV": 1.0}), sections=sections)
    assert_allclose(predict_samples(problem), compute_infusion(TIMES, [0, 6], 3, 1.6), rtol=1e-7)


def test_unbounded_factor_with_many_infusions_is_rejected():
    data = "ID,TIME,AMT,RATE,ADDL,II,DV; 1,0,12,6,30,3,; 1,90,,,,,1"
    with pytest.raises(InputError, match="31 infusions could overlap"):
        build_problem(data, {"factor": "F"}, sections={"parameters": {"k": {}, "F": {"min": 0}}})
    problem = build_problem(data, {"factor": "F"}, sections={"parameters": {"k": {}, "F": {"min": 0, "max": 1}}})
    assert_allclose(predict_samples(problem, F=0.7), compute_infusion([90], 3.0 * np.arange(31), 6, 1.4), rtol=1e-7)


def test_factor_that_changes_during_run_with_given_rate_is_rejected():
    data = "ID,TIME,AMT,RATE,WT,DV; 1,0,12,6,70,; 1,1,,,80,1"
    with pytest.raises(InputError, match="cannot depend on 'WT'"):
        build_problem(data, {"factor": "WT/70"}, sections={"inputs": {"WT": {}}})


@requires_real_data
@pytest.mark.parametrize(
    ("name", "column", "observed", "options", "run_count", "sample_count"),
    [
        ("phenobarbital.csv", "dose", "conc", {}, 59, 155),
        ("remifentanil.csv", "Amt", "conc", {}, 65, 1992),
        ("warfarin.csv", "amt", "dv", {"where": "dvid=cp"}, 32, 251),
    ],
)
def test_published_records_keep_subjects_and_samples(name, column, observed, options, run_count, sample_count):
    problem = build_problem(REAL_DIRECTORY / name, {"column": column}, observed, **options)
    assert (len(problem.runs), np.isfinite(problem.data).sum()) == (run_count, sample_count)


@pytest.mark.parametrize(
    ("column", "value", "is_used"),
    [("y", 100, True), ("y", 1, True), ("y", -1, False), ("y", 9999, False), ("DV", 100, False)],
)
def test_value_shared_by_dose_rows_is_used_unless_it_is_a_code(column, value, is_used):
    data = f"ID,TIME,AMT,{column}; 1,0,5,{value}; 1,1,,80; 1,2,,60; 2,0,5,{value}; 2,1,,70; 2,2,,50"
    problem = build_problem(data, observed=column)
    assert_allclose(problem.data[[0, 3], 0], value if is_used else np.nan)
    notes = " ".join(list_reporting_notes(problem.model, problem.table, problem.series))
    assert (f"'{column}' is {value} in the dose rows" in notes) != is_used


@pytest.mark.parametrize(("header", "label"), [("group,ID", "{0},{1}"), ("ID", "{0}")])
@pytest.mark.parametrize("is_sorted_by_time", [False, True])
def test_control_group_among_numeric_labels_is_not_comment(header, label, is_sorted_by_time):
    blocks = [(label.format(group, index), FIRST_OCCASION) for index, group in enumerate(["C", 10, 20])]
    frame = parse_rows(build_blocks(header, *blocks))
    problem = build_problem(frame.sort_values("TIME") if is_sorted_by_time else frame, {"column": "mg"}, "y")
    assert (len(problem.runs), np.isfinite(problem.data).sum()) == (3, 6)


@pytest.mark.parametrize(
    "data",
    [
        "ID,TIME,mg,y; 1,0,10,; C,1,,9; 1,2,,4; 1,3,,3",
        "row,ID,TIME,mg,y; 1,1,0,10,; C,1,1,,9; 3,1,2,,4",
        build_blocks("group,ID", ("C1,1", FIRST_OCCASION), ("1,2", FIRST_OCCASION)),
    ],
)
def test_mark_that_could_be_label_or_comment_is_rejected(data):
    with pytest.raises(InputError, match="could be a label"):
        build_problem(data, {"column": "mg"}, "y")


@pytest.mark.parametrize(
    "columns",
    [
        {"Observation ID": [101, 102, 103, 104]},
        {"observation_id": ["a1", "a2", "a3", "a4"]},
        {"blq": "no"},
        {"Censored": ["False", None, "N", "No"]},
    ],
)
@pytest.mark.parametrize("table_count", [1, 2])
def test_item_column_that_distinguishes_no_rows_is_ordinary(columns, table_count):
    frame = pd.DataFrame({"t": range(4), "x": [8, 4, 2, 1], **columns})
    model = load_model({"equations": {"x": "-k*x"}, "parameters": {"k": {}}})
    assert_allclose(
        Problem.from_table(*read_model_table(model, [frame] * table_count)).data[:, 0], [8, 4, 2, 1] * table_count
    )


def test_censoring_flag_in_one_of_several_tables_is_rejected():
    frames = [parse_rows("ID,TIME,AMT,DV; 1,0,10,; 1,1,,4").assign(BLQ=["no", flag]) for flag in ("no", "yes")]
    with pytest.raises(InputError, match="'BLQ'"):
        build_problem(frames)


def test_second_assay_listed_after_first_shares_doses():
    data = build_blocks("ID", (1, FIRST_OCCASION + FIRST_OCCASION[1:]), (2, SECOND_OCCASION + SECOND_OCCASION[1:]))
    expected = np.r_[compute_bolus([1, 1, 4, 4], [0], 10), compute_bolus([2, 2, 5, 5], [0], 20)]
    assert_allclose(predict_samples(build_problem(data, {"column": "mg"}, "y")), expected, rtol=1e-7)


def test_equal_doses_of_one_subject_add_up():
    data = build_blocks("ID", (1, FIRST_OCCASION[:1] + FIRST_OCCASION), (2, FIRST_OCCASION))
    expected = np.r_[compute_bolus([1, 4], [0], 20), compute_bolus([1, 4], [0], 10)]
    assert_allclose(predict_samples(build_problem(data, {"column": "mg"}, "y")), expected, rtol=1e-7)
