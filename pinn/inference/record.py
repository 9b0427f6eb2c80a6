"""A fit as the record that every job gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import sympy as sp

from dynamics.expressions import TIME, find_names
from dynamics.models.bounds import clip_formula, find_reachable_bounds
from dynamics.models.definition import Model
from dynamics.results.reactions import describe_reactions
from dynamics.results.record import (
    Data,
    DenseCurve,
    Measurement,
    Parameter,
    Record,
    Run,
    build_constant,
    build_misfit,
    to_finite_or_none,
)
from dynamics.results.system import System, Tabulated
from dynamics.statistics.estimates import Estimate, RunCovariance
from dynamics.statistics.metrics import compute_censored_errors
from pinn.inference.notes import generate_constant_notes
from pinn.inference.system import build_fitted_system
from pinn.result import Fit

_MAX_FULL_CORRELATION_SIZE = 100  # constants
_STRONG_CORRELATION = 0.9


@dataclass(frozen=True)
class ForecastErrors:
    """`joints` has one entry a run. Its covariance ends with each of `discrepancies` at the knots."""

    joints: Sequence[RunCovariance]
    discrepancies: dict[str, Tabulated]  # as in `System`


def build_record(
    fit: Fit,
    refit: Fit | None = None,
    constants: Mapping[str, Estimate] | None = None,
    laws: Mapping[str, Parameter] | None = None,
    errors: ForecastErrors | None = None,
) -> Record:
    """`laws` are formulas for the curves, `refit` the fit with them in place, and `constants` the ones to report.

    `errors` replaces the joint errors of `refit` in forecasts.
    """
    model, final, laws = fit.model, refit or fit, laws or {}
    constants = fit.constants if constants is None else constants
    formula_names = {symbol.name for law in laws.values() for symbol in sp.S(law.template or 0).free_symbols}
    scored = final if all(name in laws and laws[name].formula is not None for name in fit.curves) else fit
    curves = {name: _describe_curve(fit, name, constants, laws.get(name, Parameter())) for name in fit.curves}
    assert (score := scored.score) is not None
    space, parameters = scored.solution.problem.parameters, describe_constants(model, constants)
    return Record(
        kind="fit",
        solver=fit.solver,
        status=fit.status,
        message=fit.message,
        adequacy=fit.adequacy,
        notes=_update_notes(fit, constants),
        log_likelihood=to_finite_or_none(score.log_likelihood),
        autocorrelation_gain=to_finite_or_none(score.autocorrelation_gain),
        log_prior=to_finite_or_none(-space.compute_prior_cost(scored.solution.parameters))
        if space.prior_indices
        else None,
        aic=to_finite_or_none(score.aic),
        bic=to_finite_or_none(score.bic),
        minima=tuple(replace(minimum, constants=_to_user_names(model, minimum.constants)) for minimum in fit.minima),
        symbols={
            **model.symbols,
            **{name: name for name in sorted(formula_names) if name not in (*model.symbols, TIME.name)},
        },
        equations=_to_user_names(model, model.equations),
        known=_to_user_names(model, model.known),
        parameters=parameters | _describe_random_constants(scored, parameters) | _to_user_names(model, curves),
        correlations=_build_correlation_table(scored),
        reactions=describe_reactions(model, describe_constants(model, {**fit.constants, **constants}), laws),
        model=dict(model.document),
        seconds=fit.seconds,
        data=_extract_data(fit),
        measurements=_describe_measurements(fit, refit),
        curves=_to_user_names(model, {**fit.states, **{name: curve.band for name, curve in fit.curves.items()}}),
        dense_curves={
            model.symbols[name]: DenseCurve(fit.dense_times, curve.dense, None) for name, curve in fit.curves.items()
        },
        runs=tuple(_describe_run(fit, refit, index) for index in range(len(fit.runs))),
        predictive_checks=_to_user_names(model, fit.population.predictive_checks) if fit.population else {},
        system=_build_forecast_system(fit, final, laws, errors or ForecastErrors(final.joints, {})),
        networks=export_networks(fit),
    )


def _update_notes(fit: Fit, constants: Mapping[str, Estimate]) -> tuple[str, ...]:
    """Return the notes of `fit`, with those on its constants replaced if a refit has given the reported `constants`."""
    if constants is fit.constants or not fit.is_usable:
        return fit.notes
    outdated = set(generate_constant_notes(fit.solution, fit.constants))
    reported = {name: estimate for name, estimate in constants.items() if name in fit.constants}
    return (*(note for note in fit.notes if note not in outdated), *generate_constant_notes(fit.solution, reported))


def _to_user_names(model: Model, by_safe_name: Mapping[str, Any]) -> dict[str, Any]:
    return {model.get_user_name(name): value for name, value in by_safe_name.items()}


def describe_constants(model: Model, estimates: Mapping[str, Estimate]) -> dict[str, Parameter]:
    """Return them by the user's names."""
    return {
        model.get_user_name(name): replace(
            build_constant(estimate), confounded_with=tuple(map(model.get_user_name, estimate.confounded_with))
        )
        for name, estimate in estimates.items()
    }


def _describe_random_constants(fit: Fit, typical: Mapping[str, Parameter]) -> dict[str, Parameter]:
    parameters = {}
    for name, constant in fit.population.constants.items() if fit.population else ():
        user_name, (low, high) = fit.model.get_user_name(name), map(to_finite_or_none, constant.sd_interval)
        parameters[user_name] = replace(
            typical[user_name], spread=constant.sd, spread_interval=(low, high), shrinkage=constant.shrinkage
        )
        for run, (estimate, shrinkage) in constant.by_run.items():
            parameters[f"{user_name}[{run}]"] = replace(build_constant(estimate), shrinkage=shrinkage)
    return parameters


def _describe_curve(fit: Fit, name: str, constants: Mapping[str, Estimate], law: Parameter) -> Parameter:
    curve = fit.curves[name]
    if curve.verdict == "constant":
        constant = build_constant(constants[name])
        law = replace(
            law,
            profile=constant.profile,
            value=constant.value,
            std_error=constant.std_error,
            interval=constant.interval,
        )
    partners = tuple(map(fit.model.get_user_name, curve.confounded_with))
    return replace(law, verdict=curve.verdict, confounded_with=partners, uninformed=curve.uninformed)


def _build_correlation_table(fit: Fit) -> dict[str, dict[str, float | None]]:
    """Among many constants only the strong ones, or the file would grow with the square of the runs."""
    names = list(map(fit.model.get_user_name, fit.constants)) if fit.status != "evaluated" else []
    matrix = fit.correlations
    is_kept = (
        np.abs(matrix) >= _STRONG_CORRELATION
        if len(names) > _MAX_FULL_CORRELATION_SIZE
        else np.ones(matrix.shape, bool)
    )
    return {
        name: {names[column]: to_finite_or_none(matrix[row, column]) for column in np.flatnonzero(is_kept[row])}
        for row, name in enumerate(names)
    }


def _extract_data(fit: Fit) -> Data:
    table, labels = fit.table, [series.label for series in fit.measurements.values()]
    names = [name for label in labels for name in ([label] if table.resolve(label) else find_names(label))]
    columns = map(table.resolve, (*names, *(signal.column for signal in fit.model.inputs.values())))
    data = Data.from_table(table, [column for column in columns if column])
    if column := fit.model.space_column:
        return replace(data, space_name=table.resolve(column), positions=table.column(column))
    return data


def _describe_measurements(fit: Fit, refit: Fit | None) -> dict[str, Measurement]:
    measurements = {}
    for index, (name, series) in enumerate(fit.measurements.items()):
        other_errors = {"formulas": build_misfit(refit.measurements[name].errors)} if refit else {}
        typical = fit.population.typical_predictions[:, index] if fit.population else None
        if typical is not None:
            is_censored = fit.solution.problem.source.series[index].is_censored
            other_errors["typical values"] = build_misfit(compute_censored_errors(typical, series.data, is_censored))
        measurements[fit.model.get_user_name(name)] = Measurement(
            label=series.label,
            data=series.data,
            predicted=series.simulated,
            errors=build_misfit(series.errors),
            noise={"kind": series.noise_kind, "level": to_finite_or_none(series.noise_level), **series.noise_parts},
            other_errors=other_errors,
            typical=typical,
        )
    return measurements


def _describe_run(fit: Fit, refit: Fit | None, index: int) -> Run:
    model, run = fit.model, fit.runs[index]
    is_field = run.positions is not None  # a field is drawn without bands
    refitted = refit.runs[index] if refit else None
    with_formulas = (
        {name: np.interp(run.times, refitted.times, values) for name, values in refitted.observed.items()}
        if refitted
        else {}
    )
    return Run(
        name=run.name,
        times=run.times,
        start={} if is_field else describe_constants(model, run.start),
        states=_to_user_names(model, run.simulated),
        predicted=_to_user_names(model, run.observed),
        bands={} if is_field else _to_user_names(model, run.states),
        with_formulas=_to_user_names(model, with_formulas),
        positions=run.positions,
    )


def _build_forecast_system(fit: Fit, final: Fit, laws: Mapping[str, Parameter], errors: ForecastErrors) -> System:
    """A curve found constant may drift unseen beyond the data, and a formula has the discrepancy in `errors`."""
    system, problem = build_fitted_system(final, errors.joints), final.solution.problem
    if fit.model.open_terms:
        return system
    known, drifts = dict(system.known), {}
    for name, curve in fit.curves.items():
        if name in known:
            # The formula has its bounds from the start of the data on, but a simulation may begin earlier.
            parameter, formula = fit.model.parameters[name], laws[name].formula
            if formula is not None and formula.free_symbols <= {TIME}:
                earlier = find_reachable_bounds(
                    formula, (parameter.minimum, parameter.maximum), problem.start, -problem.span
                )
                known[name] = clip_formula(known[name], earlier)
        elif name not in system.curves and curve.drift > 0:
            drifts[name] = curve.drift
    return replace(system, known=known, drifts=drifts, discrepancies=errors.discrepancies)


def export_networks(fit: Fit) -> dict[str, dict[str, Any]]:
    """Return the weights of its networks as nested lists."""
    networks = {f"curve:{fit.model.symbols[name]}": curve.weights for name, curve in fit.curves.items()}
    networks |= {f"states:{run.name}": run.weights for run in fit.runs if run.weights}
    return {
        name: {key: array.tolist() for key, array in weights.to_arrays().items()} for name, weights in networks.items()
    }
