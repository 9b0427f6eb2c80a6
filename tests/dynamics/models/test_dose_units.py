"""A unit in the name of a dose column is converted to that of the time column, or rejected."""

import pytest
from numpy.testing import assert_allclose

from dynamics.errors import InputError
from tests.dynamics.models.test_dose_records import build_problem, compute_bolus, compute_infusion, predict_samples


@pytest.mark.parametrize(("name", "interval"), [("II (weeks)", 1), ("II_wk", 1), ("tau [days]", 7), ("II/h", 168)])
def test_interval_is_converted_to_days_of_dates(name, interval):
    data = f"ID,TIME,AMT,ADDL,{name},DV; 1,2025-03-03 08:00,10,2,{interval},"
    data += "; 1,2025-03-04 08:00,,,,1; 1,2025-03-23 08:00,,,,1"
    assert_allclose(predict_samples(build_problem(data)), compute_bolus([1, 20], [0, 7, 14], 10), rtol=1e-7)


@pytest.mark.parametrize(
    ("time_name", "name", "value"),
    [
        ("Hours", "DUR (min)", 240),
        ("Time_h", "DUR (min)", 240),
        ("time/hr", "TINF_min", 240),
        ("Time in hours", "Infusion duration [s]", 14_400),
        ("Hours after dose", "RATE (mg/min)", 0.05),
        ("Time (h post dose)", "RATE (mg per day)", 72),
        ("t_h", "RATE (mg min-1)", 0.05),
        ("TIME (h)", "rate_mg_min", 0.05),
        ("Months", "DUR (month)", 4),
        ("TIME (cycles)", "RATE (mg/cycles)", 3),
    ],
)
def test_infusion_is_converted_to_unit_of_time_column(time_name, name, value):
    data = f"ID,{time_name},AMT (mg),{name},DV; 1,0,12,{value},; 1,1,,,1; 1,9,,,1"
    predicted = predict_samples(build_problem(data, time=time_name))
    assert_allclose(predicted, compute_infusion([1, 9], [0], 3, 4), rtol=1e-7)


@pytest.mark.parametrize(
    ("time_name", "name", "message"),
    [
        ("TIME", "DUR (min)", "'TIME' has none"),
        ("TIME", "RATE (mg/h)", "'TIME' has none"),
        ("Time of day", "DUR (min)", "'Time of day' has none"),
        ("TIME (h)", "DUR (m)", "cannot be converted"),
        ("TIME", "DUR (fortnights)", "cannot be converted"),
        ("Days", "DUR (months)", "cannot be converted"),
        ("TIME (h)", "RATE (mL/h)", "different units of amount"),
        ("TIME (h)", "RATE (mg/kg/h)", "different units of amount"),
    ],
)
def test_unit_that_cannot_be_converted_is_rejected_by_name(time_name, name, message):
    with pytest.raises(InputError, match=message) as error:
        build_problem(f"ID,{time_name},AMT (mg),{name},DV; 1,0,12,4,; 1,1,,,1", time=time_name)
    assert f"'{name}'" in str(error.value)
