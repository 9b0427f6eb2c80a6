"""The numbers that a fit estimates: their names, roles, bounds and priors, and coordinates in which to move them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import sympy as sp

from dynamics.expressions import compile_array_function, differentiate
from dynamics.models.definition import NormalPrior, Unknown

_DIVERGED_RATIO = 1e6
_DIVERGED_PREFACTOR_RATIO = 1e90  # its order of magnitude was estimated with an exponential of 1


@dataclass(frozen=True, eq=False)
class ParameterSpace:
    """One parameter for each symbol, or one named "symbol[run]" for each run of a symbol that is `per_run`.

    The parameter of a curve is its offset. A coordinate is the logarithm of a parameter that `is_log_scaled`, and
    otherwise its value in `units`, so that a step of one is neither small nor large.
    """

    symbols: tuple[str, ...]
    definitions: tuple[Unknown, ...]  # of each parameter
    names: tuple[str, ...]
    symbol_index: np.ndarray  # of each parameter
    index_by_run: np.ndarray  # (runs, symbols): the parameter that each takes
    bounds: np.ndarray  # (2, parameters), in the user's units
    is_log_scaled: np.ndarray
    is_prefactor: np.ndarray  # whether each multiplies an exponential with a fitted argument
    magnitudes: np.ndarray  # the expected order of magnitude of each

    def __len__(self) -> int:
        return len(self.names)

    def is_far_from_magnitude(self, values: np.ndarray) -> np.ndarray:
        """Return which of `values`, in the user's units, are many decades too large or small, with no bound ahead."""
        ratios = np.abs(values) / self.magnitudes
        max_ratios = np.where(self.is_prefactor, _DIVERGED_PREFACTOR_RATIO, _DIVERGED_RATIO)
        low, high = self.bounds
        may_vanish, may_grow = (low <= 0) & (high >= 0), np.isinf(np.where(values < 0, low, high))
        return np.asarray((may_vanish & (ratios < 1 / max_ratios)) | (may_grow & (ratios > max_ratios)))

    def has_role(self, *roles: str) -> np.ndarray:
        return np.array([definition.role in roles for definition in self.definitions], bool)

    def get_index(self, symbol: str) -> int:
        """Return the parameter of `symbol` in the first run."""
        return int(self.index_by_run[0, self.symbols.index(symbol)])

    @cached_property
    def is_boxed(self) -> np.ndarray:
        """Whether both bounds of each coordinate are finite."""
        return np.asarray(np.isfinite(self.bounds).all(axis=0) & ~(self.is_log_scaled & (self.bounds[0] <= 0)))

    @cached_property
    def units(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.where(self.is_boxed & ~self.is_log_scaled, np.ptp(self.bounds, axis=0) / 10, self.magnitudes)

    def to_user_units(self, coordinates: np.ndarray, indices: Any = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """Return the values and their derivatives. `coordinates` may hold only the parameters at `indices`."""
        is_log_scaled, units = self.is_log_scaled[indices], self.units[indices]
        values = np.where(is_log_scaled, np.exp(coordinates * is_log_scaled), coordinates * units)
        return values, np.where(is_log_scaled, values, units)

    def to_coordinates(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.where(self.is_log_scaled, np.log(values), values / self.units)

    def to_dict(self, coordinates: np.ndarray) -> dict[str, float]:
        return dict(zip(self.names, self.to_user_units(coordinates)[0].tolist(), strict=True))

    def from_dict(self, values: Mapping[str, float]) -> np.ndarray:
        """Return the coordinates of `values`, with NaN for a name that is missing."""
        return self.to_coordinates(np.array([values.get(name, np.nan) for name in self.names]))

    @cached_property
    def prior_indices(self) -> list[int]:
        """The parameters that have a prior."""
        return [index for index, item in enumerate(self.definitions) if item.prior or item.log_density is not None]

    @cached_property
    def _prior_formulas(self) -> tuple[list[sp.Symbol], list[sp.Expr]]:
        """A symbol for each of `prior_indices`; then the negative log-densities and their first two derivatives."""
        symbols, costs = [sp.Symbol(f"x{index}") for index in self.prior_indices], []
        for index, symbol in zip(self.prior_indices, symbols, strict=True):
            definition = self.definitions[index]
            if (prior := definition.prior) is not None:
                costs.append(
                    _build_prior_residual(prior, symbol) ** 2 / 2 + math.log(prior.sd * math.sqrt(2 * math.pi))
                )
            else:
                original = sp.Symbol(self.symbols[self.symbol_index[index]])
                costs.append(-sp.S(definition.log_density).xreplace({original: symbol}))
        gradients = list(map(differentiate, costs, symbols))
        return symbols, [*costs, *gradients, *map(differentiate, gradients, symbols)]

    @property
    def _prior_function(self) -> Callable[..., np.ndarray]:
        return compile_array_function(*self._prior_formulas)

    def compute_prior_cost(self, values: np.ndarray) -> float:
        """Return the negative log-prior at `values`, which are in the user's units."""
        if not self.prior_indices:
            return 0.0
        return float(self._prior_function(*values[self.prior_indices]).reshape(3, -1)[0].sum())

    def evaluate_prior(self, coordinates: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the negative log-prior, its gradient, and the diagonal of its Hessian, clipped at zero."""
        gradient, curvature, indices = np.zeros(len(coordinates)), np.zeros(len(coordinates)), self.prior_indices
        if not indices:
            return 0.0, gradient, curvature
        values, derivatives = self.to_user_units(coordinates[indices], indices)
        costs, first, second = self._prior_function(*values).reshape(3, -1)
        gradient[indices] = first * derivatives
        curvature[indices] = np.maximum(second * derivatives**2 + gradient[indices] * self.is_log_scaled[indices], 0.0)
        return float(costs.sum()), gradient, curvature

    def compute_prior_residuals(self, values: np.ndarray) -> np.ndarray:
        """Return the derivative and the value of each normal prior's residual, shaped (`prior_indices`, 2)."""
        if not self.prior_indices:
            return np.empty((0, 2))
        return compile_array_function(*self._prior_residual_formulas)(*values[self.prior_indices]).reshape(-1, 2)

    @cached_property
    def _prior_residual_formulas(self) -> tuple[list[sp.Symbol], list[sp.Expr]]:
        """A symbol for each of `prior_indices`; then the derivative and the value of each one's residual in turn."""
        symbols, formulas = self._prior_formulas[0], []
        for index, symbol in zip(self.prior_indices, symbols, strict=True):
            prior = self.definitions[index].prior
            assert prior is not None
            residual = _build_prior_residual(prior, symbol)
            formulas += [differentiate(residual, symbol), residual]
        return symbols, formulas


def _build_prior_residual(prior: NormalPrior, symbol: sp.Symbol) -> sp.Expr:
    """Return the distance of `symbol` from the prior's centre, in its standard deviations."""
    deviation = sp.log(symbol / prior.centre) if prior.in_logs else symbol - prior.centre
    return sp.Mul(1 / prior.sd, deviation, evaluate=False)  # distributing the factor would lose digits near the centre


def build_parameter_space(
    definitions: Mapping[str, Unknown],
    run_names: Sequence[str],
    magnitudes: Mapping[str, float],
    prefactors: Collection[str],
) -> ParameterSpace:
    """`definitions` and `magnitudes` are keyed by symbol, and `prefactors` holds symbols."""
    names = [
        [f"{symbol}[{run}]" for run in run_names] if definition.per_run else [symbol]
        for symbol, definition in definitions.items()
    ]
    counts = np.array(list(map(len, names)), int)
    symbols, symbol_index = tuple(definitions), np.repeat(np.arange(len(counts)), counts)
    expanded = tuple(definitions[symbols[index]] for index in symbol_index)
    return ParameterSpace(
        symbols=symbols,
        definitions=expanded,
        names=tuple(name for group in names for name in group),
        symbol_index=symbol_index,
        index_by_run=np.cumsum(counts) - counts + np.arange(len(run_names))[:, None] * (counts > 1),
        bounds=np.array([[item.minimum, item.maximum] for item in expanded]).reshape(-1, 2).T,
        is_log_scaled=np.array(
            [item.minimum >= 0 if item.in_logs is None or item.random else item.in_logs for item in expanded], bool
        ),
        is_prefactor=np.array([symbols[index] in prefactors for index in symbol_index], bool),
        magnitudes=np.array([magnitudes[symbols[index]] for index in symbol_index], float),
    )
