"""Consistency checks between the fields of a loaded result, which type validation alone does not cover."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import astuple, is_dataclass, replace
from typing import Any

import numpy as np
import sympy as sp

from dynamics.models.forms import DELAY, DX, EquationClass
from dynamics.models.reactions import MAX_COEFFICIENT
from dynamics.results.record import Record
from dynamics.results.system import System


def find_inconsistent_field(result: Record) -> str | None:
    """Return the name of the first field that is inconsistent with the others, or None.

    Each check assumes that the earlier ones have passed.
    """
    data, holdout = result.data, result.holdout
    if data.zone is not None and not data.zone.is_valid():
        return "data"
    if data.origin is not None and np.isnat(data.to_user_times(np.zeros(1))).any():
        return "data"
    first_series = next((measurement.data for measurement in result.measurements.values()), None)
    if first_series is None or not _has_matching_shapes(first_series, result.measurements, result.curves):
        return "measurements"
    for measurement in result.measurements.values():
        noise = measurement.noise
        scales = [noise.get("level", "")] if "kind" in noise else noise.values()
        if any(isinstance(scale, str) for scale in scales):
            return "noise"
    if not set(result.evidence) <= set(result.equations) <= set(result.symbols.values()) or not result.equations:
        return "equations"
    for reaction in result.reactions:
        species = [*reaction.reactants.items(), *reaction.products.items()]
        if not all(name in result.symbols.values() and 0 <= count <= MAX_COEFFICIENT for name, count in species):
            return "reactions"
    if result.kind == "distil":
        has_one_target = len(result.evidence) == 1 and set(result.evidence) == set(result.measurements)
        if not (has_one_target and _has_matching_shapes(first_series, data.columns)):
            return "evidence"
    elif not (
        _is_finite_vector(data.times)
        and data.run_index is not None
        and _has_matching_shapes(first_series, data.times, data.run_index)
    ):
        return "data"
    if data.run_index is not None and not np.isin(data.run_index, range(len(data.run_names))).all():
        return "data"
    for curve in result.dense_curves.values():
        if not (_is_finite_vector(curve.times) and _has_matching_shapes(curve.times, curve)):
            return "dense_curves"
    for run in result.runs:
        is_complete = set(run.predicted) >= set(result.measurements) and set(run.states) == set(result.runs[0].states)
        if not (is_complete and _has_matching_shapes(run.times, run)):
            return "runs"
    holdout_parts: list[Any] = [replace(holdout, runs=()), *holdout.runs] if holdout else []
    if not all(_has_matching_shapes(part.times, part) for part in holdout_parts):
        return "holdout"
    for check in result.predictive_checks.values():
        has_all_percentiles = len(check.percentiles) == len(check.observed) == len(check.simulated)
        if not (has_all_percentiles and _has_matching_shapes(check.times, check)):
            return "predictive_checks"
    if result.system and result.is_usable and not _is_fully_defined(result.system):
        return "system"
    if result.system and not 0 <= result.system.ramp_width <= 1:
        return "system"
    if result.system and not _has_valid_equation_class(result, result.system):
        return "form"
    if not _is_valid_model_document(result.model or {}):
        return "model"
    return None


def _is_valid_model_document(document: dict[str, Any]) -> bool:
    """Return whether the sections that are read after loading have the expected types."""
    parameters, inputs, doses = document.get("parameters", {}), document.get("inputs", {}), document.get("doses", [])
    if not (isinstance(parameters, dict) and isinstance(inputs, dict)):
        return False
    if not (isinstance(doses, list) and all(isinstance(entry, dict) for entry in doses)):
        return False
    bounds = [entry.get(key) for entry in parameters.values() if isinstance(entry, dict) for key in ("min", "max")]
    return all(isinstance(bound, int | float | None) for bound in bounds)


def _has_valid_equation_class(result: Record, system: System) -> bool:
    """Validate the grid, which compiled code uses unchecked, and the positions, which the plots use unchecked."""
    equation_class = system.form or EquationClass()
    space, halving_count = equation_class.space, equation_class.halvings
    right_hand_sides = sp.Tuple(*system.slopes.values())
    other_formulas = sp.Tuple(
        *system.observed.values(), *system.known.values(), *system.initial.values(), *equation_class.formulas
    )
    if system.form is None:
        invalid_operators = [DELAY, DX]
    elif space:
        invalid_operators = [DELAY]
    else:
        invalid_operators = [DX]
    if other_formulas.has(DELAY, DX) or right_hand_sides.has(*invalid_operators):
        return False
    if not (0 < equation_class.step < np.inf and 0 <= halving_count < 30 and 0 <= equation_class.pull < np.inf):
        return False
    if not {*equation_class.history, *equation_class.orders, *equation_class.forcing} <= set(system.slopes):
        return False

    parts: list[Any] = [result.data, *result.runs]
    if result.holdout:
        parts += [result.holdout, *result.holdout.runs]
    for part in parts:
        if (part.positions is None) != (space is None) or not _has_matching_shapes(part.times, part.positions):
            return False
    series_count = len(system.observed)
    for guide in (run.guide for run in system.courses if run.guide):
        if not (
            _is_finite_vector(guide.times)
            and _is_finite_vector(guide.positions)
            and _has_matching_shapes(guide.times, guide.positions)
            and guide.levels.shape == (series_count,)
            and guide.values.shape == (len(guide.times), series_count)
        ):
            return False
    return not space or (8 <= space.cells < 2 ** (24 - halving_count) and 0 < space.ends[1] - space.ends[0] < np.inf)


def _has_matching_shapes(reference: Any, *containers: Any) -> bool:
    """Return whether `reference` is 1-D, and every array nested in `containers` has the same shape."""
    return np.ndim(reference) == 1 and all(array.shape == reference.shape for array in _iter_arrays(containers))


def _iter_arrays(container: Any) -> Iterator[np.ndarray]:
    """Yield the arrays in nested dataclasses, dicts and tuples."""
    if is_dataclass(container):
        container = vars(container)
    if isinstance(container, np.ndarray):
        yield container
    elif isinstance(container, dict | tuple):
        for item in container.values() if isinstance(container, dict) else container:
            yield from _iter_arrays(item)


def _is_finite_vector(values: Any) -> bool:
    """Return whether `values` is 1-D, non-empty and finite."""
    return np.ndim(values) == 1 and len(values) > 0 and bool(np.isfinite(values).all())


def _is_fully_defined(system: System) -> bool:
    """Return whether `system` defines every name that it uses, and has a value for each name that needs one."""
    return (
        bool(system.slopes and system.courses)
        and (system.network is None or _is_fully_defined(system.network))
        and _has_valid_references(system)
        and _has_valid_arrays(system)
    )


def _has_valid_references(system: System) -> bool:
    states, runs = set(system.slopes), system.courses
    doses = [*system.doses, *(dose for run in runs for dose in run.doses)]
    formulas = [*system.slopes.values(), *system.observed.values(), *system.known.values(), *system.initial.values()]
    formulas += [formula for run in runs for formula in run.initial.values()]
    formulas += [infusion.factor for infusion in system.infusions]
    formulas += [dose.amount for dose in doses]
    defined_names = {"t", *states, *system.constants, *system.known, *system.curves}
    if system.form:
        formulas += system.form.formulas
        if system.form.space:
            defined_names.add(system.form.space.name)
    required_inputs = {symbol.name for formula in formulas for symbol in formula.free_symbols} - defined_names
    for infusion in system.infusions:
        required_inputs |= {name for channel in infusion.channels for name in astuple(channel)}
    return (
        {*system.initial, *system.counters, *(dose.state for dose in doses)} <= states
        and all(infusion.state in states for infusion in system.infusions)
        and all(required_inputs <= set(run.inputs) and set(run.initial) <= states for run in runs)
        and set(system.discrepancies) <= set(system.known) - set(system.drifts)
    )


def _has_valid_arrays(system: System) -> bool:
    tables = [*system.curves.values(), *system.discrepancies.values()]
    tables += [table for run in system.courses for table in run.inputs.values()]
    for table in tables:
        is_finite = _is_finite_vector(table.times) and _is_finite_vector(table.values)
        if not (is_finite and _has_matching_shapes(table.times, table.values)):
            return False
    spline_times = [curve.times for curve in system.curves.values()]
    if system.curves or system.discrepancies:
        spline_times.append(np.array(system.knots))
    if not all(len(times) > 1 and (np.diff(times) > 0).all() for times in spline_times):
        return False
    value_count = len(system.constants) + 2 * len(system.slopes)
    covariance_size = value_count + (len(system.curves) + len(system.discrepancies)) * len(system.knots)
    return all(
        run.values.shape == (value_count,) and run.covariance.shape == (covariance_size, covariance_size)
        for run in system.courses
    )
