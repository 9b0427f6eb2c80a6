"""A system's constants by name, with their uncertainty in the user's units."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Sequence

import numpy as np
import sympy as sp

from discover.symbolic.system import Flux, TermSystem
from dynamics.statistics.estimates import Estimate, build_estimate

# A constant is reported as confounded with another beyond this correlation, if its relative error is this large too.
_MIN_CONFOUNDED_CORRELATION, _MIN_CONFOUNDED_ERROR = 0.999, 0.25


class NamedSystem:
    """`covariance` is in the fit's coordinates, where positive constants are logarithms.

    The coefficients of `fixed_fluxes` are 1 by definition, and get no name.
    """

    def __init__(
        self,
        system: TermSystem,
        symbols: Sequence[sp.Symbol],
        covariance: np.ndarray,
        dof: float,
        fixed_fluxes: Container[Flux] = (),
    ):
        taken = {symbol.name for symbol in symbols}
        unused_names = (name for number in itertools.count(1) if (name := f"c{number}") not in taken)
        is_free = np.ones(system.parameter_count, bool)
        is_free[: len(system.fluxes)] = [flux not in fixed_fluxes for flux in system.fluxes]
        parameters = [sp.Symbol(next(unused_names)) if has_name else sp.S.One for has_name in is_free]
        self.names = tuple(parameter.name for parameter in parameters if parameter != 1)
        self.values = system.parameters[is_free]
        flags = [np.zeros(len(system.fluxes), bool), *(factor.shape.is_log_scaled for factor in system.constants)]
        self._is_log_scaled = np.concatenate(flags)[is_free]
        self.derivatives = np.where(self._is_log_scaled, self.values, 1.0)  # of `values` by their coordinates
        self.covariance, self._dof = covariance[np.ix_(is_free, is_free)], dof
        self.rates = system.build_rates(symbols, parameters)
        self.templates = system.build_templates(symbols, parameters)

    @property
    def numbers(self) -> dict[sp.Symbol, float]:
        return dict(zip(map(sp.Symbol, self.names), self.values.tolist(), strict=True))

    def estimate_constants(self, template: sp.Expr) -> dict[str, Estimate]:
        """Return the constants that stand in `template`."""
        used = {symbol.name for symbol in template.free_symbols}
        return {name: self._build_estimate(index) for index, name in enumerate(self.names) if name in used}

    def _build_estimate(self, index: int) -> Estimate:
        errors, value = np.sqrt(np.abs(self.covariance.diagonal())), float(self.values[index])
        partners: tuple[str, ...] = ()
        if errors[index] * abs(self.derivatives[index]) > _MIN_CONFOUNDED_ERROR * abs(value):
            is_correlated = np.abs(self.covariance[index]) > _MIN_CONFOUNDED_CORRELATION * errors * errors[index]
            partners = tuple(self.names[other] for other in np.flatnonzero(is_correlated) if other != index)
        if not self._is_log_scaled[index]:
            estimate = build_estimate(value, errors[index], self._dof)
            return Estimate(value, estimate.std_error, estimate.interval, partners)
        ratio = math.exp(min(build_estimate(0.0, errors[index], self._dof).interval[1], 100.0))
        return Estimate(value, value * float(errors[index]), (value / ratio, value * ratio), partners)
