"""The analysis shared by the first paper's four simulated studies: errors against the truth and the published ones."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import sympy as sp

import pinn
import pipelines
from dynamics.expressions import find_names, parse_formula
from dynamics.statistics.metrics import ErrorMetrics, compute_errors, compute_relative_l2
from pinn.methods import solved_at
from pipelines.studies import plots, timing
from pipelines.studies.command import Options
from pipelines.studies.report import Cell, Report, Section
from pipelines.studies.simulated import Simulated, evaluate_formula
from pipelines.studies.timing import BASELINE, PAPER, TimedFit

_EVALUATION_INTERVAL_COUNT = 400  # most evaluation times lie between the rows, where the data do not constrain a curve
_LAYER_WIDTH = 40  # in the paper's comparison of depths
_METRICS = ("MAE", "MSE", "RMSE")
_RECOVERY_TOLERANCE = 1e-4  # a formula's relative L2 error, over 1.5 times the span of the data
_PUBLISHED_RESOLUTION = 1e-7  # the smallest non-zero error that the paper's tables can show
_SUPPORT_BY_VERDICT = {"constant": "no: a constant suffices", "varying": "it varies"}


@dataclass(frozen=True)
class Published:
    """One method's errors in the paper, in the order of the system's parameters and states."""

    label: str
    parameter_errors: Sequence[float]
    mae: Sequence[float] = ()
    rmse: Sequence[float] = ()

    @property
    def mse(self) -> np.ndarray:
        """The square of `rmse`, which agrees with the paper's MSE to four digits."""
        return np.square(self.rmse)


@dataclass(frozen=True)
class Study:
    title: str
    system: Simulated
    recipe: pinn.Recipe
    published: Sequence[Published]
    suggested_forms: Mapping[str, str]  # the formulas that the paper proposes for its learnt curves
    varying: Mapping[str, str]  # instances of those formulas, from which data with varying parameters are simulated
    varying_times: np.ndarray
    given_forms: Sequence[str] = ()  # the parameters whose formula is given to that fit, and not searched for
    starts: Sequence[Mapping[str, float]] = ()  # initial states of several runs, if one cannot identify all curves
    decimals: int | None = None  # to which the data are rounded, if the paper prints them as a table
    shallow: pinn.Recipe | None = None  # also trained, and used for a data-only baseline with constant parameters
    published_cost: Sequence[tuple[str, int, float]] = ()  # method, epochs and seconds
    published_by_depth: Sequence[tuple[int, int, Mapping[str, Sequence[float]]]] = ()  # depth, epochs and estimates
    published_by_epochs: Mapping[int, Sequence[float]] = field(default_factory=dict)  # errors of the states

    def run(self, options: Options) -> Report:
        system, model = self.system, self.system.build_model()
        data = system.simulate()
        if self.decimals is not None:
            data = data.round(self.decimals)
        trials = [timing.run_default(data, model, options)]
        comparisons = []
        if options.recipe == "paper":
            checkpoint_epochs = list(self.published_by_epochs)
            checkpoints = list(timing.run_recipe(PAPER, data, model, self.recipe, options, checkpoint_epochs))
            trials.append(checkpoints[-1])
            if self.shallow:
                label = f"{self.shallow.depth} layer of {self.shallow.width}"
                trials += timing.run_recipe(label, data, model, self.shallow, options)
            trials += _run_baseline(
                data, system.build_model(varying=not self.shallow), self.shallow or self.recipe, options
            )
            if self.published_by_epochs:
                comparisons.append(self._compare_epochs(checkpoints))
            if self.published_by_depth:
                comparisons.append(self._compare_depths(data, options))
        sections = [
            _build_parameter_section(system, trials, self.published),
            _build_state_section(system, data, trials, self.published),
            timing.build_cost_section(trials, self.published_cost),
            *comparisons,
            _fit_suggested_forms(system, data, trials[0].fit, self.suggested_forms),
            _recover_varying_parameters(self, options),
        ]
        return Report(self.title, timing.FIRST_PAPER, sections)

    def _compare_epochs(self, checkpoints: Sequence[TimedFit]) -> Section:
        rows: list[list[Cell]] = []
        for checkpoint in checkpoints:
            errors = [
                compute_relative_l2(series.fitted, series.data) for series in checkpoint.fit.measurements.values()
            ]
            rows.append([checkpoint.label, checkpoint.fit.steps, *errors])
        rows += [["Published (Table 9)", epochs, *errors] for epochs, errors in self.published_by_epochs.items()]
        text = "Our errors are relative L2 errors of the states, along one training. The paper does not define its own."
        return Section("Training for longer", text, ["Method", "Epochs", *self.system.equations], rows)

    def _compare_depths(self, data: pd.DataFrame, options: Options) -> Section:
        system, model = self.system, self.system.build_model()
        true_values = np.array(list(system.parameters.values()), float)
        rows: list[list[Cell]] = []
        for depth, epochs, published_estimates in self.published_by_depth:
            recipe = replace(self.recipe, depth=depth, width=_LAYER_WIDTH, epochs=epochs)
            trials = list(timing.run_recipe(PAPER, data, model, recipe, options))
            trials += _run_baseline(data, model, recipe, options)
            for trial in trials:
                *_, errors = _compute_parameter_errors(system, trial).values()
                rows.append([trial.label, depth, trial.fit.steps, *np.median(errors, axis=1), trial.seconds])
            for label, estimates in published_estimates.items():
                rows.append([f"Published, {label}", depth, epochs, *np.abs(np.subtract(estimates, true_values)), None])
        text = f"Layers of {_LAYER_WIDTH} units. Our errors are medians over the span, and the paper's at one instant."
        columns = ["Method", "Layers", "Epochs", *system.parameters, "CPU seconds"]
        return Section("Shallow and deep networks", text, columns, rows)


def _run_baseline(data: pd.DataFrame, model: Any, recipe: pinn.Recipe, options: Options) -> Iterator[TimedFit]:
    return timing.run_recipe(BASELINE, data, model, replace(recipe, residual="none"), options)


def _summarize_accuracy(system: Simulated, default: TimedFit, published: Sequence[Published]) -> str:
    """Return sentences that compare the errors of the `default` fit with the lowest published ones."""
    parameter_errors = np.max(
        [errors.max(axis=1) for errors in _compute_parameter_errors(system, default).values()], axis=0
    )
    published_parameter_errors = np.min([method.parameter_errors for method in published], axis=0)
    published_parameter_errors = np.where(published_parameter_errors, published_parameter_errors, _PUBLISHED_RESOLUTION)
    # The MAE and the RMSE of each state, shaped (2, states).
    state_errors = np.array([(errors.mae, errors.rmse) for errors in _compute_state_errors(system, default.fit)]).T
    published_state_errors = np.min([(method.mae, method.rmse) for method in published if method.mae], axis=0)

    is_as_accurate = dict(zip(system.parameters, parameter_errors <= published_parameter_errors, strict=True))
    is_as_accurate |= zip(system.equations, (state_errors <= published_state_errors).all(axis=0), strict=True)
    less_accurate = ", ".join(name for name in is_as_accurate if not is_as_accurate[name])
    comparison = f"above the published ones for {less_accurate}" if less_accurate else "at or below every published one"
    return (
        f"Over the whole span, no parameter errs by more than {parameter_errors.max():.1e}, and no state's RMSE "
        f"exceeds {state_errors[1].max():.1e}. The errors are {comparison}."
    )


def _get_evaluation_times(system: Simulated) -> np.ndarray:
    return np.linspace(system.times[0], system.times[-1], _EVALUATION_INTERVAL_COUNT + 1)


def _evaluate_parameters(fit: pinn.Fit, names: Sequence[str], times: np.ndarray) -> dict[str, np.ndarray]:
    if fit.curves:
        return {name: fit.curves[name].network.at(times)[:, 0] for name in names}
    return {name: np.full_like(times, fit.constants[name].value) for name in names}


def _compute_parameter_errors(system: Simulated, trial: TimedFit) -> dict[str, np.ndarray]:
    """Return absolute errors shaped (parameters, times), by the name of each estimator that applies to `trial`."""
    times, names = _get_evaluation_times(system), list(system.parameters)

    def compute_absolute_errors(estimates: Mapping[str, np.ndarray], times: np.ndarray) -> np.ndarray:
        return np.abs([estimates[name] - evaluate_formula(system.parse_parameter(name), times) for name in names])

    errors = {}
    if trial.fit.curves and len(names) == len(system.equations):
        # At the initial time a state may be zero, and its rate constant then drops out of the equations.
        errors["scenario 1"] = compute_absolute_errors(solved_at(trial.fit, times[1:]), times[1:])
    if trial.label != BASELINE or not trial.fit.curves:
        estimator = "scenario 2" if trial.fit.curves else "as constants"
        errors[estimator] = compute_absolute_errors(_evaluate_parameters(trial.fit, names, times), times)
    return errors


def _compute_state_errors(system: Simulated, fit: pinn.Fit) -> list[ErrorMetrics]:
    exact = system.simulate()
    return [compute_errors(fit.states[name].value, exact[name]) for name in system.equations]


def _build_parameter_section(system: Simulated, trials: Sequence[TimedFit], published: Sequence[Published]) -> Section:
    rows: list[list[Cell]] = []
    for trial in trials:
        for estimator, errors in _compute_parameter_errors(system, trial).items():
            rows.append([f"{trial.label}, {estimator}", "largest", *errors.max(axis=1)])
            if trial is not trials[0] and trial.fit.curves:
                rows.append([f"{trial.label}, {estimator}", "median", *np.median(errors, axis=1)])
    rows += [[f"Published, {method.label}", "at one instant", *method.parameter_errors] for method in published]

    times, names = _get_evaluation_times(system), list(system.parameters)
    estimates = {
        trial.label: _evaluate_parameters(trial.fit, names, times) for trial in trials if trial.label != BASELINE
    }
    panels = []
    for name in names:
        truth = evaluate_formula(system.parse_parameter(name), times)
        series = {label: (times, curves[name]) for label, curves in estimates.items()}
        margin = max(1e-3 * np.abs(truth).max(), *(1.1 * np.abs(values - truth).max() for _, values in series.values()))
        limits = (truth.min() - margin, truth.max() + margin)
        panels.append(plots.plot_lines(f"{name}(t)", series, (times, truth), xlabel="t", ylim=limits))
    text = (
        "Absolute errors over the whole span, with every parameter declared as varying. Scenario 1 solves the "
        "equations for the parameters at each instant, from the state network and its derivative. Scenario 2 "
        "reads the parameters' own networks."
    )
    if len(names) > len(system.equations):
        text += " Here there are more parameters than equations, so scenario 1 has no answer."
    findings = [_summarize_accuracy(system, trials[0], published), *trials[0].fit.notes]
    return Section("Parameters", text, ["Method", "Error", *names], rows, panels, findings)


def _build_state_section(
    system: Simulated, data: pd.DataFrame, trials: Sequence[TimedFit], published: Sequence[Published]
) -> Section:
    errors_by_label = {trial.label: _compute_state_errors(system, trial.fit) for trial in trials}
    rows: list[list[Cell]] = []
    for metric in _METRICS:
        attribute = metric.lower()
        for label, state_errors in errors_by_label.items():
            rows.append([label, metric, *(getattr(errors, attribute) for errors in state_errors)])
        rows += [
            [f"Published, {method.label}", metric, *getattr(method, attribute)] for method in published if method.mae
        ]

    times, names = _get_evaluation_times(system), list(system.equations)
    exact = system.simulate(times)
    trajectories = {trial.label: pd.DataFrame(trial.fit.runs[0].network.at(times), columns=names) for trial in trials}
    fitted = trajectories[trials[0].label].assign(t=times)
    panels = [plots.plot_solution(data, fitted), plots.plot_phase_space(data, fitted, names)]
    for name in names:
        series = {
            label: (times, np.abs(trajectory[name] - exact[name]).clip(lower=1e-16))
            for label, trajectory in trajectories.items()
        }
        panels.append(plots.plot_lines(f"Absolute error of {name}", series, xlabel="t", yscale="log"))
    text = "The state networks against the exact solution, at the table's rows."
    return Section("States", text, ["Method", "Error", *names], rows, panels)


def _fit_suggested_forms(
    system: Simulated, data: pd.DataFrame, free_fit: pinn.Fit, forms: Mapping[str, str]
) -> Section:
    """Fit `forms` inside the equations. Whether a parameter varies is taken from `free_fit`, which has free curves."""
    constants = [name for form in forms.values() for name in find_names(form) if name != "t"]
    fit = pinn.fit(data, {**system.build_model(), "terms": dict(forms), "parameters": dict.fromkeys(constants, {})})
    values = {sp.Symbol(name): estimate.value for name, estimate in fit.constants.items()}
    rows: list[list[Cell]] = []
    for name, form in forms.items():
        template = parse_formula(form, ["t", *constants])
        curve = evaluate_formula(template.xreplace(values), fit.dense_times)
        support = _SUPPORT_BY_VERDICT.get(free_fit.curves[name].verdict, "the data cannot tell")
        rows.append([name, template, curve.mean(), np.ptp(curve), support])
    constant_names = ", ".join(name for name in forms if free_fit.curves[name].verdict == "constant")
    if constant_names:
        finding = f"The paper's data do not support the forms that it suggests for {constant_names}: constants suffice."
    else:
        finding = "No parameter was found to be constant."
    text = (
        "Each form is fitted inside the equations, to the paper's data, which were made with constant parameters. "
        "The swing is the fitted form's largest value less its smallest."
    )
    columns = ["Parameter", "Form", "Mean", "Swing", "Supported?"]
    return Section("The suggested forms", text, columns, rows, findings=[finding])


def _recover_varying_parameters(study: Study, options: Options) -> Section:
    """Fit noise-free data simulated with the formulas of `study.varying`, and compare the formulas found with them."""
    system = replace(study.system, parameters=study.varying, times=study.varying_times)
    given_forms = {name: study.suggested_forms[name] for name in study.given_forms}
    data = [replace(system, start=start).simulate() for start in study.starts] or system.simulate()
    model = system.build_model(known_initial_state=not study.starts, forms=given_forms)
    result = pipelines.calibrate(data, model, **options.job_arguments)

    rows: list[list[Cell]] = []
    panels, unrecovered = [], []
    extended_times = np.linspace(system.times[0], 1.5 * system.times[-1], 300)
    for name in system.parameters:
        estimate, curve, true_formula = result.parameters[name], result.dense_curves[name], system.parse_parameter(name)
        formula_error = _compute_formula_error(estimate.formula, true_formula, extended_times)
        if not formula_error < _RECOVERY_TOLERANCE:  # also if it is NaN
            unrecovered.append(name)
        truth = evaluate_formula(true_formula, curve.times)
        network_error = compute_relative_l2(curve.band.value, truth)
        rows.append([name, true_formula, estimate.formula or "none", estimate.search, network_error, formula_error])
        series = {"network": (curve.times, curve.band.value)}
        if curve.formula is not None:
            series["formula"] = (curve.times, curve.formula)
        panels.append(plots.plot_lines(f"{name}(t)", series, (curve.times, truth), xlabel="t"))

    if unrecovered:
        outcome = f"{', '.join(unrecovered)} could not be recovered"
    else:
        outcome = f"every formula is recovered to {_RECOVERY_TOLERANCE:.2%}"
    runs_text = f"One run cannot fix these curves, so there are {len(study.starts)}, of " if study.starts else ""
    forms_text = f"Only the form of {', '.join(given_forms)} is" if given_forms else "No form is"
    text = (
        f"{runs_text}{len(system.times)} exact rows. {forms_text} given to the search. "
        "The errors are relative L2 errors: the network's over the span of the data, and the formula's over "
        f"one half as long again, where a wrong form would show. {' '.join(result.notes)}"
    )
    columns = ["Parameter", "True", "Found", "Search", "Network's error", "Formula's error"]
    findings = [f"From data that really vary in those forms, {outcome}."]
    return Section("Data that really vary", text, columns, rows, panels, findings)


def _compute_formula_error(formula: sp.Expr | None, true_formula: sp.Expr, times: np.ndarray) -> float:
    """Return the relative L2 error at `times`, or NaN unless `formula` is a function of time alone."""
    if formula is None or any(symbol.name != "t" for symbol in formula.free_symbols):
        return np.nan
    return compute_relative_l2(evaluate_formula(formula, times), evaluate_formula(true_formula, times))
