"""An initial profile that the model leaves open, as Gaussian basis functions with coefficients for each run."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import sympy as sp

from dynamics.forms.scales import get_positions
from dynamics.models.definition import Unknown
from dynamics.models.forms import DX, Space
from dynamics.models.problem import Problem
from pinn.estimation.discretization import get_equation_class, replace_equation_class

_BASIS_SIZES = (6, 8, 11, 15, 20, 27, 36, 48, 64, 85)
_MAX_COEFFICIENT_COUNT = 600  # over all runs
_WIDTH = 1.3  # in spacings: equal coefficients leave a ripple of 1e-7, and the basis is still well conditioned


def _evaluate_basis_function(space: Space, size: int, position: Any, index: Any, library: Any) -> Any:
    """`library` has the functions of NumPy or of SymPy."""
    low, high = space.ends
    if space.is_periodic:
        chord = library.sin((position - low) * (math.pi / (high - low)) - index * (math.pi / size))
        return library.exp(-((size / math.pi / _WIDTH) ** 2) * chord**2)
    offset = (position - low) * ((size - 3) / (high - low)) + 1 - index  # one centre lies beyond each end
    return library.exp(-(offset**2) / _WIDTH**2)


def _build_design(space: Space, size: int, positions: np.ndarray) -> np.ndarray:
    return np.asarray(_evaluate_basis_function(space, size, positions[:, None], np.arange(size), np))


@lru_cache(maxsize=64)  # SymPy is slow to build them
def _build_formulas(name: str, ends: tuple[float, float], is_periodic: bool, size: int) -> list[sp.Expr]:
    space = Space(name, name, *ends, is_periodic)
    unevaluated = SimpleNamespace(sin=partial(sp.sin, evaluate=False), exp=partial(sp.exp, evaluate=False))
    return [_evaluate_basis_function(space, size, sp.Symbol(name), index, unevaluated) for index in range(size)]


def _list_basis_sizes(problem: Problem) -> list[int]:
    position_count = min(len(np.unique(get_positions(problem)[run.rows])) for run in problem.runs)
    max_size = min(position_count, _MAX_COEFFICIENT_COUNT / len(problem.runs) / len(problem.model.states))
    return [size for size in _BASIS_SIZES if size <= max_size] or [min(position_count, _BASIS_SIZES[0])]


def _fit_coefficients(space: Space, size: int, positions: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, float]:
    """Return them with their residual sum of squares."""
    design = _build_design(space, size, positions)
    coefficients = np.linalg.lstsq(design, values, rcond=1e-4)[0]
    return coefficients, float(np.sum((design @ coefficients - values) ** 2))


def _with_profile_formulas(
    problem: Problem, coefficients: Mapping[str, Sequence[np.ndarray]], non_negative_states: Container[str]
) -> tuple[Problem, dict[str, float]]:
    """Return the problem and the values of its new constants, from each state's `coefficients` in each run."""
    model, equation_class = problem.model, get_equation_class(problem)
    initial, constants, values, space = {}, dict[str, Unknown](), dict[str, float](), equation_class.space
    assert space is not None
    for state, by_run in coefficients.items():
        names = [f"_start_{state}_{index}" for index in range(len(by_run[0]))]
        formulas = _build_formulas(space.name, space.ends, space.is_periodic, len(names))
        profile = sp.Add(*map(sp.Mul, map(sp.Symbol, names), formulas))
        initial[state] = sp.Max(0, profile, evaluate=False) if state in non_negative_states else profile
        magnitude = next(float(np.nanstd(series.values)) for series in problem.series if str(series.formula) == state)
        constants |= dict.fromkeys(names, Unknown(per_run=True, guess=magnitude or 1.0, role="initial_state"))
        for run, run_coefficients in zip(problem.runs, by_run, strict=True):
            values |= zip((f"{name}[{run.name}]" for name in names), run_coefficients.tolist(), strict=True)
    kept = {name: item for name, item in model.parameters.items() if name not in equation_class.start_constants}
    model = replace(model, initial={**model.initial, **initial}, parameters=kept | constants)
    return replace_equation_class(replace(problem, model=model), start_constants=tuple(constants)), values


def with_fitted_profiles(problem: Problem) -> tuple[Problem, dict[str, float], dict[int, float]]:
    """Return the problem, the coefficients that follow the first profiles, and each series' residual squares there."""
    model = problem.model
    space = get_equation_class(problem).space
    positions = get_positions(problem)
    table = problem.table
    assert space is not None
    coefficients, residual_squares, non_negative_states = {}, {}, []
    is_initial = table.times == np.array([run.start for run in problem.runs])[table.run_index]
    for index, series in enumerate(problem.series):
        if (state := str(series.formula)) not in model.states or state in model.initial:
            continue
        rows, sizes = np.flatnonzero(is_initial & np.isfinite(series.values)), _list_basis_sizes(problem)
        rows_by_run = np.split(rows, np.flatnonzero(np.diff(table.run_index[rows])) + 1)
        fits = [
            [_fit_coefficients(space, size, positions[run], series.values[run]) for run in rows_by_run]
            for size in sizes
        ]
        squares = np.array([sum(run_squares for _, run_squares in by_run) for by_run in fits])
        # Generalised cross-validation, with the usual factor against following the noise.
        dofs = len(rows) - 1.4 * len(rows_by_run) * np.array(sizes)
        best = min(int(np.argmin(np.where(dofs > 0, squares / dofs**2, np.inf))) + 1, len(fits) - 1)
        coefficients[state], residual_squares[index] = [values for values, _ in fits[best]], float(squares[best])
        # Where a field is empty, growth would amplify the least negative value that its noise gives the profile.
        design = _build_design(space, sizes[best], np.unique(positions[rows]))
        minimum = min((design @ values).min() for values in coefficients[state])
        has_reaction = model.slopes[model.states.index(state)].replace(DX, lambda _: sp.S.Zero).has(series.formula)
        if has_reaction and -2 * math.sqrt(squares[best] / len(rows)) < minimum < 0:
            non_negative_states.append(state)
    return *_with_profile_formulas(problem, coefficients, non_negative_states), residual_squares


def with_more_basis_functions(problem: Problem, values: Mapping[str, float]) -> tuple[Problem, dict[str, float]] | None:
    """Return the same profiles, whose coefficients are among `values`, in the next larger basis if there is one."""
    equation_class, sizes, coefficients, is_larger = get_equation_class(problem), _list_basis_sizes(problem), {}, False
    assert (space := equation_class.space) is not None
    positions = np.linspace(*space.ends, 4 * sizes[-1])
    for state in problem.model.states:
        if names := [name for name in equation_class.start_constants if name.rpartition("_")[0] == f"_start_{state}"]:
            size = next((size for size in sizes if size > len(names)), len(names))
            is_larger |= size > len(names)
            design = _build_design(space, len(names), positions)
            profiles = (design @ [values[f"{name}[{run.name}]"] for name in names] for run in problem.runs)
            coefficients[state] = [_fit_coefficients(space, size, positions, profile)[0] for profile in profiles]
    non_negative_states = [state for state in coefficients if isinstance(problem.model.initial[state], sp.Max)]
    return _with_profile_formulas(problem, coefficients, non_negative_states) if is_larger else None
