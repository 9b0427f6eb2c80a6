"""Every compiled integrator takes curves that are written in the opaque basis functions."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import sympy as sp
from scipy.integrate import cumulative_simpson
from scipy.special import erf

from dynamics.basis_functions import Gaussian, QuinticBSpline, Softplus, UnitClip
from dynamics.expressions import TIME, compile_array_function
from dynamics.forms.fixed_step import FixedStepIntegrator
from dynamics.forms.pulses import RefiningRun
from dynamics.models.definition import Unknown
from dynamics.models.file import load_model
from dynamics.models.problem import Problem
from dynamics.shooting.adaptive import SensitivityIntegrator
from dynamics.table import read_table

CELL_COUNT = 45
TIMES = np.linspace(0, 10, 11)
COEFFICIENTS = sp.symbols(f"c0:{CELL_COUNT + 5}")
VALUES = 0.5 * np.sin(np.arange(len(COEFFICIENTS)) / 4)
BASIS = [QuinticBSpline(CELL_COUNT * UnitClip((TIME - 1) / 8) - index) for index in range(-2, CELL_COUNT + 3)]
CURVE = Softplus(0.3 + sp.Add(*(symbol * function for symbol, function in zip(COEFFICIENTS, BASIS, strict=True))))
DIFFERENTIATED = 20  # the index of a coefficient
SPACE = {"space": {"r": {"min": 0, "max": 1}}, "initial": {"x": 0}}


def build_problem(document, curve=CURVE, coefficients=COEFFICIENTS, **columns):
    model = load_model({"parameters": {"k": {"varying": True}}, "initial": {"x": 0}, **document})
    model = model.with_formulas({"k": curve}, {symbol.name: Unknown(guess=0.0) for symbol in coefficients})
    if model.form:
        model = replace(model, form=replace(model.form, step=0.05, halvings=1))
    table = read_table(pd.DataFrame({"t": TIMES, "x": 1.0, **columns}), min_time_count=1)
    return Problem.from_table(model, table)


def predict(integrator, values=VALUES):
    """Return the first output at the rows, and its derivative by one coefficient."""
    parameters = np.array([[values[int(name[1:])] for name in integrator.names]])
    seeds, rows = np.ones_like(parameters), np.arange(len(TIMES))
    outputs = integrator.evaluate_outputs(
        parameters, seeds, integrator.integrate(parameters, seeds, 1e-9), rows, 0 * rows
    )
    return outputs[:, [0, 1 + integrator.names.index(f"c{min(DIFFERENTIATED, len(values) - 1)}")]].T


@pytest.fixture(scope="module")
def reference():
    """The curve and its derivative at the rows, and their integrals."""
    times = np.linspace(0, 10, 2001)
    splines = compile_array_function([TIME], BASIS)(times)
    argument = 0.3 + VALUES @ splines
    curve = np.array([np.logaddexp(0, argument), splines[DIFFERENTIATED] / (1 + np.exp(-argument))])
    return curve[:, ::200], cumulative_simpson(curve, x=times, initial=0)[:, ::200]


def test_adaptive_integrator_takes_spline_in_rhs_and_observable(reference):
    problem = build_problem({"equations": {"x": "k"}})
    integrator = SensitivityIntegrator(problem, [sp.sympify("x + k")], {})
    assert not integrator.events.formulas and len(integrator.segments.spans) == 2
    assert np.allclose(predict(integrator), sum(reference), atol=1e-5)


@pytest.mark.parametrize(
    "document",
    [
        {"equations": {"x": "k", "y": "-delay(y, 1)"}, "initial": {"x": 0, "y": 0}},
        # The mean of the field is the integral of the flux through its boundary, and diffusion makes it uniform.
        {"equations": {"x": "100*dx(dx(x))"}, "boundary": {"x": {"left": {"slope": 0}, "right": {"slope": "k/100"}}}}
        | SPACE,
    ],
    ids=["delay", "boundary condition"],
)
def test_fixed_step_integrator_takes_spline(document, reference):
    integrator = FixedStepIntegrator(build_problem(document, r=0.5), [sp.sympify("x + k")], {})
    assert not isinstance(integrator.run_integrators[0], RefiningRun)
    assert np.allclose(predict(integrator), sum(reference), atol=2e-3)


def test_radial_basis_function_of_a_state_raises_no_event():
    x, weight = sp.symbols("x c0")
    problem = build_problem({"equations": {"x": "k"}}, weight / Gaussian(x**2), [weight])
    integrator = SensitivityIntegrator(problem, [x], {})
    assert not integrator.events.formulas
    states, _ = predict(integrator, [0.1])
    assert np.allclose(np.sqrt(np.pi / 2) * erf(states / np.sqrt(2)), 0.1 * TIMES, atol=1e-6)
