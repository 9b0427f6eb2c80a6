"""The one simulation driver. An integrator gives the states of an ensemble, and this turns them into bands."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import sympy as sp

from dynamics.results.record import with_run_doses
from dynamics.results.system import System, SystemRun
from dynamics.simulation.changes import Changes
from dynamics.simulation.ensemble import Ensemble
from dynamics.simulation.evaluator import ZERO, Block
from dynamics.simulation.ode import DEFAULT_TOLERANCE, integrate_ode
from dynamics.simulation.solver import MAX_STEPS
from dynamics.statistics.estimates import Band

_MAX_LOG_HALF_WIDTH = 5.0  # beyond this, a first-order band in logarithms means nothing


@dataclass(frozen=True)
class Trajectory:
    """The outputs of a simulation, with 95% limits that leave out the measurement noise."""

    bands: tuple[Band, ...]  # one for each output
    samples: np.ndarray  # (outputs, paths, times); there are no paths without process noise

    @property
    def values(self) -> np.ndarray:
        """The estimates, shaped (times, outputs)."""
        return np.column_stack([band.value for band in self.bands])


def simulate_system(
    system: System,
    run: SystemRun,
    times: np.ndarray,
    outputs: Sequence[sp.Expr] | None = None,
    changes: Changes | None = None,
    *,
    positions: np.ndarray | None = None,
    path_count: int = 0,
    seed: int = 0,
    tolerance: float = DEFAULT_TOLERANCE,
    max_steps: int = MAX_STEPS,
) -> Trajectory:
    """Return `outputs`, by default the states, along `run` at non-decreasing `times`.

    Up to the first time the run goes as it was fitted, and from then on `changes` apply. A counter is its increase
    since the previous distinct time, and NaN at the first. Raises `SimulationError` if the solution diverges.

    Args:
        positions: In space, the position that belongs to each time.
        path_count: Under process noise, how many sample paths to return. `seed` draws them.
        tolerance: The relative tolerance for ordinary equations. Other classes use fixed steps.
        max_steps: For ordinary equations, the limit on evaluations of the right-hand side between two breakpoints.
    """
    system, changes = with_run_doses(system, run), changes or Changes()
    rows: slice | np.ndarray = slice(None)
    if positions is None and not np.diff(times).all():
        times, rows = np.unique(times, return_inverse=True)
    states = list(map(sp.Symbol, system.slopes))
    outputs = states if outputs is None else list(outputs)
    if system.form is None:
        blocks = integrate_ode(system, run, times, changes, tolerance, max_steps)
    else:
        from dynamics.simulation.fixed_step import integrate_fixed_step  # loads Numba

        blocks = integrate_fixed_step(system, run, times, positions, outputs, changes, path_count, seed)

    limit_blocks, sample_blocks, boundary_blocks = [], [], []
    for ensemble, values, boundary_derivatives in _evaluate_outputs(blocks, times, positions, outputs):
        limit_blocks.append(ensemble.compute_limits(values))
        sample_blocks.append(values[..., : path_count if ensemble.scheme == "sampling" else 0].copy())
        boundary_blocks.append(boundary_derivatives)
    limits, samples = np.concatenate(limit_blocks, axis=2), np.concatenate(sample_blocks, axis=1)
    derivatives_at_zero = dict(zip(states, np.nan_to_num(np.concatenate(boundary_blocks, axis=1)), strict=False))
    bands = tuple(
        _clip_band_at_zero(Band(*limits[:, index, rows]), output, derivatives_at_zero)
        for index, output in enumerate(outputs)
    )
    return Trajectory(bands, samples[:, rows].transpose(0, 2, 1))


def _evaluate_outputs(
    blocks: Iterable[Block], times: np.ndarray, positions: np.ndarray | None, outputs: list[sp.Expr]
) -> Iterator[tuple[Ensemble, np.ndarray, np.ndarray]]:
    """Yield each block's ensemble, its outputs (outputs, times, members), and its derivatives at zero (states, times).

    The last are each state's derivative where that state is zero. Only ordinary equations with errors have them.
    """
    first_row = 0
    for evaluator, consecutive_blocks in groupby(blocks, lambda block: block.evaluator):
        system, ensemble = evaluator.system, evaluator.ensemble
        state_symbols, at_zero = list(map(sp.Symbol, system.slopes)), []
        if system.form is None and ensemble.member_count > 1:
            at_zero = [formula.xreplace({sp.Symbol(name): ZERO}) for name, formula in system.slopes.items()]
        formulas = [*outputs, *at_zero]
        evaluate = None if formulas == state_symbols else evaluator.compile(evaluator.resolve(formulas), is_output=True)
        counters = [evaluator.state_names.index(name) for name in system.counters]
        previous_totals = np.full((len(counters), 1, ensemble.member_count), np.nan)
        for _, states in consecutive_blocks:
            rows = slice(first_row, first_row + states.shape[1])
            first_row = rows.stop
            if counters:
                totals = states[counters]
                states[counters], previous_totals = np.diff(totals, axis=1, prepend=previous_totals), totals[:, -1:]
            block_positions = 0.0 if positions is None else positions[rows, None]
            values = evaluate(times[rows, None], states, positions=block_positions) if evaluate else states
            yield ensemble, values[: len(outputs)], values[len(outputs) :, :, 0].copy()


def _clip_band_at_zero(band: Band, output: sp.Expr, derivatives_at_zero: Mapping[sp.Symbol, np.ndarray]) -> Band:
    """Return `band` without negative values, if `output` cannot have any.

    A state whose derivative is not negative at zero cannot cross zero, nor can sums and products of such states.
    """
    value = band.value
    derivatives = [derivatives_at_zero[symbol] for symbol in output.free_symbols if symbol in derivatives_at_zero]
    if not derivatives or np.min(derivatives) < 0 or (value < -1e-9 * np.nanmax(np.abs(value), initial=0.0)).any():
        return band
    if not output.xreplace({symbol: sp.Dummy(positive=True) for symbol in output.free_symbols}).is_positive:
        return band
    low, high = band.low, band.high
    if not np.any(derivatives):  # it grows or decays in proportion to itself, so its errors are multiplicative
        with np.errstate(all="ignore"):
            log_half_width = np.where(value > 0, (high - value) / value, 0.0)
        low = value * np.exp(-log_half_width)
        high = np.maximum(high, value * np.exp(log_half_width.clip(max=_MAX_LOG_HALF_WIDTH)))
    return Band(value, np.minimum(np.maximum(low, 0.0), value), high)
