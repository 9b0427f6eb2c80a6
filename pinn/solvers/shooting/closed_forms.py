"""Scale factors of observables and scales of noise, whose optima have closed forms and need no new integration.

They are solved for at every point, so a search moves only among the other parameters.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import sympy as sp

from dynamics.expressions import differentiate
from dynamics.observation.distributions import Distribution
from pinn.solvers.shooting.compilation import CompiledProblem

# How a series' noise scale depends on a factor of its observable.
_INDEPENDENT, _PROPORTIONAL, _NO_CLOSED_FORM = range(3)


class ClosedForms:
    """`factor_symbols` and `scale_symbols` hold the index of the symbol that each measured value determines, or -1."""

    def __init__(self, compiled: CompiledProblem, distributions: Sequence[Distribution], has_floor: Sequence[bool]):
        self.compiled, integrator, space = compiled, compiled.integrator, compiled.space
        count, states = len(distributions), set(map(sp.Symbol, compiled.problem.model.states))
        observables, scales = integrator.outputs[:count], integrator.outputs[count:]
        used = [
            observable.free_symbols | scale.free_symbols for observable, scale in zip(observables, scales, strict=True)
        ]
        factor_symbols, scale_symbols, couplings = np.full(count, -1), np.full(count, -1), np.zeros(count, int)
        for symbol_index in range(integrator.direction_count, len(space.symbols)):
            symbol, index = sp.Symbol(space.symbols[symbol_index]), space.index_by_run[0, symbol_index]
            definition, users = space.definitions[index], [series for series in range(count) if symbol in used[series]]
            if (
                definition.per_run
                or definition.random
                or index in space.prior_indices
                or not space.is_log_scaled[index]
            ):
                continue
            is_gaussian = all(distributions[series].is_gaussian for series in users)
            if not users or not is_gaussian or compiled.is_censored[np.isin(compiled.series, users)].any():
                continue
            derivatives = [differentiate(observables[series], symbol) for series in users]
            is_in_scale = [scales[series].has(symbol) for series in users]
            multiplies_scales = all(is_in_scale) and not any((scales[series] / symbol).has(symbol) for series in users)
            if not any(derivatives) and multiplies_scales and (scale_symbols[users] < 0).all():
                scale_symbols[users] = symbol_index
            is_linear = all(item.free_symbols & states and not item.has(symbol) for item in derivatives)
            kinds = {(distributions[series].is_logarithmic, has_floor[series]) for series in users}
            if is_linear and (factor_symbols[users] < 0).all() and len(kinds) == 1:
                is_logarithmic, is_floored = kinds.pop()
                is_factor = not any((observables[series] / symbol).has(symbol) for series in users)
                factor_symbols[users], couplings[users] = symbol_index, _NO_CLOSED_FORM
                if not any(is_in_scale) and not is_floored:
                    couplings[users] = _INDEPENDENT
                elif multiplies_scales and is_factor and not is_logarithmic:
                    couplings[users] = _PROPORTIONAL
        self.factor_symbols, self.scale_symbols = factor_symbols[compiled.series], scale_symbols[compiled.series]
        self._couplings = np.zeros(len(space.symbols) + 1, int)  # by symbol; the last is for the index -1
        self._couplings[factor_symbols] = couplings
        solved = [
            index for index in {*factor_symbols, *scale_symbols} - {-1} if self._couplings[index] != _NO_CLOSED_FORM
        ]
        self.is_solved = np.isin(np.arange(len(space)), space.index_by_run[0, solved])
        is_purely_logarithmic = [
            item.is_logarithmic and not floor for item, floor in zip(distributions, has_floor, strict=True)
        ]
        self._is_logarithmic = np.array(is_purely_logarithmic)[compiled.series]

    def _sum_by_symbol(self, symbol_indices: np.ndarray, *weights: np.ndarray | None) -> list[np.ndarray]:
        return [np.bincount(symbol_indices + 1, values, len(self._couplings))[1:] for values in weights]

    def solve_noise_scales(self, residuals: np.ndarray) -> np.ndarray:
        """Return the change in the logarithm of each symbol, or NaN."""
        squares, counts = self._sum_by_symbol(self.scale_symbols, residuals**2, None)
        return np.asarray(np.log(squares / counts + 1e-300) / 2)

    def solve_factors(
        self, residuals: np.ndarray, jacobian: np.ndarray, scales: np.ndarray, is_start: bool
    ) -> np.ndarray:
        """The same. It is exact, except for a factor beside an offset under logarithmic noise."""
        derivatives, data = jacobian[np.arange(len(residuals)), self.factor_symbols], self.compiled.data / scales
        products = derivatives * residuals, derivatives**2, derivatives * data, data**2
        gradient, curvature, cross, squares, log_counts, counts = self._sum_by_symbol(
            self.factor_symbols, *products, self._is_logarithmic * derivatives * scales, None
        )
        step, couplings = -gradient / curvature, self._couplings[:-1]
        is_log_step = (log_counts > 0.999 * counts) | ((log_counts > 0) & (step < 0))
        shifts = np.where(is_log_step, step.clip(-10), np.log(np.maximum(1 + step, 1e-3)))
        if is_start:
            return np.asarray(shifts)
        proportional_shifts = -np.log((cross + np.sqrt(cross**2 + 4 * squares * counts)) / (2 * squares))
        return np.where(couplings == _INDEPENDENT, shifts, proportional_shifts * (couplings == _PROPORTIONAL))
