"""How a fit ended, and what its reader should be told beside the answer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from dynamics.models.definition import Model
from dynamics.models.reporting import format_times
from dynamics.observation.diagnostics import ResidualDiagnostics, classify_adequacy, describe_errors
from dynamics.results.record import Status
from dynamics.statistics.estimates import Estimate
from pinn.estimation.interfaces import Solution
from pinn.estimation.refits import find_diverged_parameters
from pinn.inference.uncertainty import Uncertainty
from pinn.result import Curve

UNCONVERGED_NOTE = "The optimiser was still making small gains when it stopped; a parameter may be drifting."
_MAX_NAMED_COUNT = 12


def join_names(model: Model, names: Sequence[str]) -> str:
    parts = list(map(model.get_user_name, names[:_MAX_NAMED_COUNT]))
    if len(names) > _MAX_NAMED_COUNT:
        parts.append(f"{len(names) - _MAX_NAMED_COUNT} more")
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def classify_status(
    solution: Solution, diagnostics: Sequence[ResidualDiagnostics], is_cut_short: bool
) -> tuple[Status, str]:
    """Return the status with its message."""
    model = solution.problem.model
    if is_cut_short:
        return "out-of-budget", "The time budget ran out before the fit had converged. Allow more time."
    for series in diagnostics:
        if series.wrap_period:
            return "converged", (
                f"'{series.label}' jumps by {series.wrap_period:.4g}, like an angle that wraps, "
                "and the model does not. "
                f"Unwrap the column, as numpy.unwrap(values, period={series.wrap_period:.7g}) does, and fit again."
            )
    if diverged := find_diverged_parameters(solution):
        return "failed", (
            f"{join_names(model, diverged)} ran off toward 0 or infinity, so the fit has no optimum. "
            "The data may call for a simpler model. Otherwise give a min, a max or a prior."
        )
    adequacy, misfits = classify_adequacy(diagnostics)
    if adequacy != "poor":
        return "converged", ""
    priors = ", the priors" if any(parameter.prior for parameter in model.parameters.values()) else ""
    vary = "" if model.varying else ", or let a parameter vary with { varying = true }"
    return "converged", (
        f"The best fit misses {describe_errors(misfits)} of the spread of the data, so it explains little. "
        f"Check the equations, the units, the bounds{priors} and the start{vary}. "
        "If the model is right, give a rough guess for a parameter or two."
    )


def generate_notes(
    uncertainty: Uncertainty,
    diagnostics: Sequence[ResidualDiagnostics],
    constants: Mapping[str, Estimate],
    curves: Mapping[str, Curve],
    sensor_fault: str,
) -> Iterator[str]:
    solution, inflation = uncertainty.solution, uncertainty.variance_inflation
    model, space = solution.problem.model, solution.problem.parameters
    observed = {symbol.name for series in solution.problem.source.series for symbol in series.formula.free_symbols}
    if not model.counters and (hidden := [name for name in model.states if name not in observed]):
        pronoun = "them" if hidden[1:] else "it"
        yield f"No column measures {join_names(model, hidden)}, so only the equations bear on {pronoun}."
    yield from _describe_curves(model, curves, sensor_fault, uncertainty.quantile)
    yield from generate_constant_notes(solution, constants)
    if not curves and any(item.std_error > 0.5 * abs(item.value) and not item.profile for item in constants.values()):
        yield "Wide intervals rest on the curvature at the optimum alone. --profile follows the likelihood itself."
    yield from _describe_data(solution, diagnostics)
    if heterogeneous := [space.names[index] for index in inflation.heterogeneous_indices]:
        names = join_names(model, heterogeneous)
        yield f"The runs disagree on {names}. Intervals allow for that; per_run = true fits each."
    if (factor := inflation.autocorrelation_factor * solution.hyperparameters.max_tempering) > 1.05:
        yield f"Residuals are correlated in time, so the noise was counted as {factor:.2g} times larger."


def _describe_curves(model: Model, curves: Mapping[str, Curve], sensor_fault: str, quantile: float) -> Iterator[str]:
    constant = {name: curve for name, curve in curves.items() if curve.verdict == "constant"}
    if confounded := [name for name, curve in constant.items() if curve.confounded_with]:
        yield f"Constants suffice for {join_names(model, confounded)}. As free curves they would be confounded."
    undetermined = [name for name, curve in curves.items() if curve.verdict == "undetermined"]
    if sensor_fault:
        yield (
            f"With {sensor_fault}, constant parameters fit as well as a varying {join_names(model, undetermined)}. "
            "Check the sensor, or write that fault into [observe]."
        )
    elif undetermined:
        yield f"The data cannot tell whether or how {join_names(model, undetermined)} varies. Fix one, or measure more."
    for name, curve in constant.items():
        yield (
            f"Over half of the time, a lasting change in {model.get_user_name(name)} "
            f"of more than {curve.ruled_out:.2g} "
            f"is ruled out. By the end of the data, one of about {quantile * curve.drift:.2g} could have gone unseen."
        )


def generate_constant_notes(solution: Solution, constants: Mapping[str, Estimate]) -> Iterator[str]:
    model, space = solution.problem.model, solution.problem.parameters
    reported_pairs, undetermined, at_bounds, notes = set[frozenset[str]](), [], [], []
    bounds = {name: tuple(space.bounds[:, index].tolist()) for index, name in enumerate(space.names)}
    magnitudes = dict(zip(space.names, space.magnitudes, strict=True))
    for name, estimate in constants.items():
        low, high = estimate.interval
        if min(abs(estimate.value - bound) for bound in bounds[name]) < 0.01 * min(
            estimate.std_error, magnitudes[name]
        ):
            at_bounds.append(name)
        if estimate.confounded_with:
            pairs = {frozenset((name, other)) for other in estimate.confounded_with}
            if not pairs & reported_pairs:
                others = join_names(model, estimate.confounded_with)
                notes.append(f"The data cannot separate {model.get_user_name(name)} from {others}.")
            reported_pairs |= pairs
        elif math.isinf(estimate.std_error) and (low, high) == bounds[name]:
            undetermined.append(name)
        elif math.isinf(high - low):
            side = f"above {low:.3g}" if math.isinf(high) else f"below {high:.3g}"
            notes.append(f"The data only show that {model.get_user_name(name)} is {side}. Its value is no estimate.")
    yield from notes[:_MAX_NAMED_COUNT]
    if undetermined:
        yield f"The data do not determine {join_names(model, undetermined)}. Such a value is no estimate."
    for side_index, option in enumerate(("min", "max")):
        names = [
            name
            for name, estimate in constants.items()
            if name not in (*undetermined, *at_bounds)
            and math.isfinite(bounds[name][side_index])
            and estimate.interval[side_index] == bounds[name][side_index]
        ]
        if names:
            yield (
                f"The interval of {join_names(model, names)} ends at the bound given as {option}, "
                "so the data set no limit on that side."
            )
    if at_bounds:
        yield f"At a bound, where a standard error is only a rough guide: {join_names(model, at_bounds)}."


def _describe_data(solution: Solution, diagnostics: Sequence[ResidualDiagnostics]) -> Iterator[str]:
    model, source = solution.problem.model, solution.problem.source
    for series in diagnostics:
        if series.is_systematic and series.relative_rmse > 0.01:
            yield (
                f"The model departs from '{series.label}' systematically, by {series.relative_rmse:.1%} of its spread."
            )
        if series.sd_ratio > 1:
            yield (
                f"'{series.label}' scatters {series.sd_ratio:.2g} times as much as its given sd. "
                "Intervals allow for that."
            )
    for series, noise in zip(diagnostics, solution.hyperparameters.noise, strict=True):
        if series.outlier_times and not noise.distribution.is_heavy_tailed and not model.space_column:
            yield (
                f"'{series.label}' lies far from the fit {format_times(source.table, np.array(series.outlier_times))}. "
                'If that is a slip or a code for "missing", blank the cell; if outliers are to be expected, choose '
                '"student" noise.'
            )
    held_ramps = [
        name
        for (name, definition), signal in zip(model.inputs.items(), source.runs[0].inputs, strict=True)
        if signal.held and definition.of_dose is None and len(signal.breaks) > max(0.8 * len(signal.times), 5)
    ]
    if held_ramps and any(series.is_systematic for series in diagnostics):
        yield f'{join_names(model, held_ramps)} changes at most rows, but is held between them. Try between = "linear".'
    for measured in source.series:
        if measured.is_censored.any():
            is_inferred = source.table.get_censored_column(measured.label) is None
            advice = " If they are plain values, name a kind under [noise]." if is_inferred else ""
            censored_count = measured.is_censored.sum()
            yield f"{censored_count} value(s) of '{measured.label}' count as below a detection limit.{advice}"
