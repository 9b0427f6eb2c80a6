"""Error propagation by an ensemble: perturbed copies of the uncertain quantities of one run.

For first-order errors, member 0 is the estimate, and the others are displaced along the independent sources of error.
All members take the same steps, so their differences are derivatives that are free of the integrator's own error.
Under process noise the members are random draws.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np

from dynamics.results.system import System, SystemRun, Tabulated
from dynamics.statistics.estimates import compute_t_quantile

Scheme = Literal["central", "forward", "sampling"]

MAX_PATH_COUNT = 1000  # members of a sampling ensemble
_RELATIVE_STEP = {"central": 1e-6, "forward": 1e-7}
_MIN_SCALE_IN_STANDARD_ERRORS = {"central": 1e-3, "forward": 1.0}  # sets the step of a quantity that is near zero
_LAG_COUNT = 30


class Ensemble:
    """Every array has the members along its last axis. By default the only member is the estimate.

    `deviations` is shaped (quantities, members), with the rows of `compute_error_factor`. `steps` holds the
    finite-difference step of each source of error, in standard errors.
    """

    def __init__(
        self,
        system: System,
        run: SystemRun,
        deviations: np.ndarray | None = None,
        steps: np.ndarray | None = None,
        scheme: Scheme = "central",
    ):
        self.system, self.run, self.scheme = system, run, scheme
        self.steps = np.empty(0) if steps is None else steps
        value_count, table_count = len(run.values), len(system.curves) + len(system.discrepancies)
        knot_error_count = table_count * len(system.knots)
        if deviations is None:
            deviations = np.zeros((value_count + knot_error_count + table_count + len(system.drifts), 1))
        self.deviations, self.member_count = deviations, deviations.shape[1]

        values = run.values[:, None] + deviations[:value_count]
        self.constants, self.initial_states, self.final_states, _ = system.split_values(values)
        self.time_deviations = deviations[value_count:]  # of the functions of time
        self._knot_errors = self.time_deviations[:knot_error_count].reshape(
            table_count, len(system.knots), self.member_count
        )
        self._extrapolation_errors = self.time_deviations[knot_error_count : knot_error_count + table_count]
        self._drifts = self.time_deviations[knot_error_count + table_count :]

    @staticmethod
    def from_differences(
        system: System, run: SystemRun, factor: np.ndarray, scheme: Scheme, extra_steps: Sequence[float] = ()
    ) -> Ensemble:
        """Return the estimate and its displacements along the columns of `factor`, from `compute_error_factor`.

        Under the forward scheme, each of `extra_steps` adds a member that only the integrator perturbs.
        """
        constants = system.split_values(np.abs(run.values))[0]
        state_scales, table_scales = compute_state_scales(system, run), _compute_table_scales(system)
        knot_scales = np.repeat(table_scales, len(system.knots))
        scales = np.r_[constants, state_scales, state_scales, knot_scales, np.ones(len(table_scales))]
        scales = np.r_[scales, list(system.drifts.values())]
        scales = np.maximum(scales, _MIN_SCALE_IN_STANDARD_ERRORS[scheme] * np.linalg.norm(factor, axis=1)) + 1e-300
        steps = _RELATIVE_STEP[scheme] / np.abs(factor / scales[:, None]).max(axis=0)
        remainder = -factor * steps if scheme == "central" else np.zeros((len(factor), len(extra_steps)))
        deviations = np.c_[np.zeros(len(factor)), factor * steps, remainder]
        return Ensemble(system, run, deviations, np.r_[steps, extra_steps], scheme)

    def select_members(self, indices: Sequence[int]) -> Ensemble:
        """Return the members at `indices`, for evaluation only: they give no limits."""
        return Ensemble(self.system, self.run, self.deviations[:, indices])

    def compute_limits(self, values: np.ndarray) -> np.ndarray:
        """Return the centre and the 95% limits of `values`, shaped (3, ...), from all members' (..., members)."""
        if self.scheme == "sampling":
            return np.array([values.mean(axis=-1), *np.percentile(values, (2.5, 97.5), axis=-1)])
        centre = values[..., 0]
        if self.member_count == 1:
            return np.array([centre, centre, centre])
        if self.scheme == "central":
            above, below = np.split(values[..., 1:], 2, axis=-1)
            differences = (above - below) / 2
        else:
            differences = values[..., 1:] - values[..., :1]
        standard_errors = np.linalg.norm(differences / self.steps, axis=-1)
        half_widths = compute_t_quantile(self.system.freedom or np.inf) * standard_errors
        return np.array([centre, centre - half_widths, centre + half_widths])

    def evaluate_curves(self, t: Any) -> list[np.ndarray]:
        """Return each curve for all members. `t` is a number, or is shaped (times, 1)."""
        return [
            spline(np.minimum(np.maximum(t, spline.x[0]), spline.x[-1])) + self._evaluate_error(index, t)
            for index, spline in enumerate(self.splines)
        ]

    def evaluate_parameter_errors(self, t: Any, is_output: bool = False) -> list[np.ndarray]:
        """Return each drift and then each discrepancy for all members. `t` is a number, or is shaped (times, 1).

        A drift that the data could not detect took half their span, and grows at that rate beyond them. An output has
        the drift within the data too, so that its band is continuous at their end. The right-hand side does not, since
        the final states are fitted.
        """
        system = self.system
        first_index = len(system.curves)
        discrepancies = [self._evaluate_error(first_index + index, t) for index in range(len(system.discrepancies))]
        if not system.drifts:
            return discrepancies
        start, end = self.data_span
        growth = 1 + 2 * (t - end) / (end - start)
        growth = np.maximum(growth, 0.0) if is_output else growth * (t > end)
        return [drift * growth for drift in self._drifts] + discrepancies

    @cached_property
    def splines(self) -> list[Any]:
        """SciPy's cubic spline through each curve's table."""
        tables = [np.array([curve.times, curve.values], float) for curve in self.system.curves.values()]
        return [_build_spline(table.tobytes()) for table in tables]

    @cached_property
    def data_span(self) -> tuple[float, float]:
        """The first and the last time of all fitted runs."""
        return min(run.start for run in self.system.courses), max(run.end for run in self.system.courses)

    def _evaluate_error(self, index: int, t: Any) -> Any:
        """Return the error of a curve or discrepancy: a spline through the knots, plus a growing part beyond them."""
        if not self._has_time_deviations:
            return 0.0
        knots = self.system.knots
        spline, growth = self._error_models[index]
        clipped = np.minimum(np.maximum(t, knots[0]), knots[-1])
        extrapolation = np.interp(np.abs(t - clipped), growth.times, growth.values) * self._extrapolation_errors[index]
        return spline(clipped).reshape(*np.shape(t)[:1], -1) + extrapolation

    @cached_property
    def _has_time_deviations(self) -> bool:
        return bool(self.time_deviations.any())

    @cached_property
    def _error_models(self) -> list[tuple[Any, Tabulated]]:
        from scipy.interpolate import CubicSpline  # slow to load, and input errors must not wait for it

        growths = [*map(_estimate_change_by_lag, self.system.curves.values()), *self.system.discrepancies.values()]
        splines = [CubicSpline(self.system.knots, errors) for errors in self._knot_errors]
        return list(zip(splines, growths, strict=True))


def compute_error_factor(system: System, run: SystemRun, ignored: Sequence[int] = ()) -> np.ndarray:
    """Return F, shaped (quantities, sources of error), such that F Fᵀ is the covariance of the uncertain quantities.

    These are the entries of the run's covariance, and then the change beyond the data of each curve, discrepancy and
    drift. The entries at the `ignored` indices are taken as exact.
    """
    kept = np.delete(np.arange(len(run.covariance)), list(ignored))
    fitted = factorize_covariance(np.nan_to_num(run.covariance[np.ix_(kept, kept)]))
    extrapolation = np.r_[np.ones(len(system.curves) + len(system.discrepancies)), list(system.drifts.values())]
    factor = np.zeros((len(run.covariance) + len(extrapolation), fitted.shape[1] + len(extrapolation)))
    factor[kept, : fitted.shape[1]] = fitted
    factor[len(run.covariance) :, fitted.shape[1] :] = np.diag(extrapolation)
    return factor


def factorize_covariance(covariance: np.ndarray) -> np.ndarray:
    """Return F of full column rank such that F Fᵀ is `covariance`, which may be singular and badly scaled."""
    standard_errors = np.sqrt(covariance.diagonal().clip(min=0))
    units = np.where(standard_errors > 0, standard_errors, 1.0)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(units, units))
    is_kept = eigenvalues > 1e-14
    return np.asarray(standard_errors[:, None] * eigenvectors[:, is_kept] * np.sqrt(eigenvalues[is_kept]))


def compute_state_scales(system: System, run: SystemRun) -> np.ndarray:
    """Return a positive typical magnitude for each state, from its values at the ends of `run`."""
    _, initial_states, final_states, _ = system.split_values(np.abs(run.values))
    scales = np.maximum(initial_states, final_states)
    scales[scales == 0] = scales.max() or 1.0
    return np.asarray(scales)


@lru_cache(maxsize=16)  # all runs share the curves
def _build_spline(times_and_values: bytes) -> Any:
    from scipy.interpolate import CubicSpline  # slow to load, and input errors must not wait for it

    return CubicSpline(*np.frombuffer(times_and_values).reshape(2, -1))


def _compute_table_scales(system: System) -> list[float]:
    tables = [*system.curves.values(), *system.discrepancies.values()]
    return [float(np.abs(table.values).max()) or 1.0 for table in tables]


def _estimate_change_by_lag(curve: Tabulated) -> Tabulated:
    """Return the root-mean-square change of `curve` by time lag, made non-decreasing.

    Beyond the data a curve keeps its end value, with the change over as long a time within them as its error.
    """
    shifts = np.unique(np.geomspace(1, len(curve.times) // 2, _LAG_COUNT).astype(int))
    changes = [np.sqrt(np.mean((curve.values[shift:] - curve.values[:-shift]) ** 2)) for shift in shifts]
    lags = curve.times[np.r_[0, shifts]] - curve.times[0]
    return Tabulated(lags, np.maximum.accumulate([0.0, *changes]), "linear")
