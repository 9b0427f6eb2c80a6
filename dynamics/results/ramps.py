"""The system that an adaptive solver integrates: each step in a state is a ramp of the saved `ramp_width`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import sympy as sp

from dynamics.expressions import STEP_FUNCTIONS, TIME
from dynamics.models.smoothing import compute_ramp_widths, evaluate_size, find_steps, smooth_steps
from dynamics.results.system import System, SystemRun


def with_ramps(system: System, run: SystemRun) -> System:
    """Return `system` with its ramps written out for `run`, and with switched-off terms guarded.

    The result has a `ramp_width` of 0, so a second call returns it unchanged.
    """
    formulas = [*system.slopes.values(), *system.known.values()]
    if not system.ramp_width or not sp.Tuple(*formulas, *system.observed.values()).has(*STEP_FUNCTIONS):
        return system
    constants = dict(zip(map(sp.Symbol, system.constants), run.values.tolist(), strict=False))
    constants |= {sp.Symbol(name): float(formula) for name, formula in system.known.items() if formula.is_number}
    positive = [symbol for symbol, value in constants.items() if value > 0]
    states = list(map(sp.Symbol, system.slopes))
    sizes = _estimate_sizes(system, run, constants)
    widths = compute_ramp_widths(find_steps(formulas, states), states, sizes, system.ramp_width)
    return replace(
        system,
        slopes={name: smooth_steps(formula, widths, positive) for name, formula in system.slopes.items()},
        known={name: smooth_steps(formula, widths, positive) for name, formula in system.known.items()},
        observed={name: smooth_steps(formula, {}, positive) for name, formula in system.observed.items()},
        ramp_width=0.0,
    )


def _estimate_sizes(system: System, run: SystemRun, constants: dict[sp.Symbol, float]) -> dict[sp.Symbol, float]:
    """Return `constants`, and the typical magnitude in `run` of every other symbol."""
    _, initial_states, final_states, _ = system.split_values(np.abs(run.values))
    state_sizes = np.maximum(initial_states, final_states)
    state_sizes = np.maximum(state_sizes, 1e-3 * state_sizes.max() or 1.0)
    sizes = constants | dict(zip(map(sp.Symbol, system.slopes), state_sizes.tolist(), strict=True))
    for name, table in {**system.curves, **run.inputs}.items():
        sizes[sp.Symbol(name)] = np.abs(table.values).max()
    sizes[TIME] = run.end - run.start
    for name, formula in system.known.items():
        if not formula.is_number:
            sizes[sp.Symbol(name)] = evaluate_size(formula, sizes)
    return sizes
