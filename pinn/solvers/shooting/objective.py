"""The objective of shooting for runs that share their parameters, with its gradient and Gauss-Newton curvature."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dynamics.observation.autocorrelation import whiten_ar1
from dynamics.observation.model import Noise
from dynamics.observation.noise_model import NoiseModel
from pinn.estimation.interfaces import Hyperparameters
from pinn.estimation.parameters import ParameterSpace
from pinn.solvers.shooting.closed_forms import ClosedForms
from pinn.solvers.shooting.compilation import CompiledProblem

SEARCH_TOLERANCE, ANSWER_TOLERANCE = 1e-6, 1e-9  # of the integration


@dataclass(frozen=True)
class ValueTerms:
    """One item for each measured value. Derivatives are by the coordinates of the symbols of its run."""

    predicted: np.ndarray
    scales: np.ndarray
    costs: np.ndarray
    residuals: np.ndarray
    jacobian: np.ndarray  # of the residuals, at a fixed scale
    log_scale_jacobian: np.ndarray
    by_log_scale: np.ndarray  # the derivative of the cost
    scale_information: np.ndarray  # Fisher's, on the logarithm of the scale

    @property
    def gradients(self) -> np.ndarray:
        return np.asarray(
            self.residuals[:, None] * self.jacobian + self.by_log_scale[:, None] * self.log_scale_jacobian
        )


@dataclass(frozen=True)
class Point:
    coordinates: np.ndarray
    cost: float  # with the constants' priors, but not the curves'
    gradient: np.ndarray
    curvature: np.ndarray
    terms: ValueTerms
    paths: np.ndarray  # (rows, states, 1 + directions)


class CoordinateFunction:
    """A cost over the coordinates of `space`, within `limits`. Those that are idle have no effect on it."""

    space: ParameterSpace
    limits: np.ndarray
    initial: np.ndarray
    is_idle: np.ndarray

    def to_coordinates(self, values: Mapping[str, float]) -> np.ndarray:
        """Return those of `values`, with the initial ones for missing names."""
        coordinates = self.space.from_dict(values)
        return np.asarray(np.where(np.isnan(coordinates), self.initial, coordinates).clip(*self.limits))


class Objective(CoordinateFunction):
    """If it `fits_noise`, the noise parameters are coordinates, and `hyperparameters` gives only their kinds."""

    def __init__(self, compiled: CompiledProblem, hyperparameters: Hyperparameters, fits_noise: bool):
        self.compiled, self.hyperparameters, self.fits_noise = compiled, hyperparameters, fits_noise
        self.space, self.limits, self.initial = compiled.space, compiled.limits.copy(), compiled.initial
        self.evaluation_count = 0
        problem, series_count = compiled.problem, len(hyperparameters.noise)
        self.is_filtered = problem.is_filtered
        self._output_rows = np.repeat(compiled.rows, 2)
        self._output_indices = np.c_[compiled.series, compiled.series + series_count].ravel()
        self.series_indices = [np.flatnonzero(compiled.series == index) for index in range(series_count)]
        tempering = np.broadcast_to(hyperparameters.tempering, series_count)[compiled.series]
        self._weights = None if hyperparameters.max_tempering == 1 else 1 / tempering
        self._run_factors = np.ones(len(compiled.data))
        # Values that share a kind of noise are scored together. The key has the index of a fitted floor's symbol.
        keys: list[tuple[str, float, int | None]] = []
        is_fitted = np.zeros(len(self.space), bool)
        for index, noise in enumerate(hyperparameters.noise):
            fits_floor = index in compiled.floor_symbols and (noise.floor > 0 or self.is_filtered)
            if fits_noise and index in compiled.scale_symbols and noise.distribution.has_scale:
                is_fitted[self.space.get_index(compiled.scale_symbols[index])] = True
            if fits_noise and fits_floor:
                is_fitted[self.space.get_index(compiled.floor_symbols[index])] = True
            if self.is_filtered:
                # The filter has a floor in the formula of its scale, under the distribution that a fit starts from.
                kind = problem.fitted.series[index].noise.distribution.name if fits_floor else noise.kind
                keys.append((kind, 0.0, None))
            else:
                floor_index = self.space.symbols.index(compiled.floor_symbols[index]) if fits_floor else None
                keys.append((noise.kind, noise.floor, floor_index))
            if index in compiled.floor_symbols and not problem.fits_noise_jointly:
                self._run_factors[self.series_indices[index]] = noise.scale_factors
        self._keys = keys
        self._groups = {
            key: np.flatnonzero(np.array([other == key for other in keys])[compiled.series]) for key in keys
        }
        self.is_idle = self.space.has_role("noise") & ~is_fitted

    @cached_property
    def _closed_forms(self) -> ClosedForms:
        distributions = [NoiseModel(kind, 1.0).distribution for kind, _, _ in self._keys]
        return ClosedForms(self.compiled, distributions, [floor_index is not None for *_, floor_index in self._keys])

    @property
    def has_closed_form(self) -> np.ndarray:
        return self._closed_forms.is_solved if self.fits_noise else np.zeros(len(self.space), bool)

    def _build_group_noise(
        self, key: tuple[str, float, int | None], indices: np.ndarray, scales: np.ndarray, values: np.ndarray
    ) -> NoiseModel:
        kind, floor, floor_index = key
        is_censored = self.compiled.is_censored[indices]
        noise = NoiseModel(kind, 1.0, floor, scales[indices], is_censored if is_censored.any() else None)
        if not noise.distribution.has_scale:
            return replace(noise, scale=0.0)
        return noise if floor_index is None else replace(noise, floor=float(values[0, floor_index]))

    def get_noise(self, values: np.ndarray, terms: ValueTerms) -> Noise:
        """Return each series' noise at its median scale. `values` holds each run's symbols."""
        if not self.fits_noise:
            return self.hyperparameters.noise
        result = []
        for key, indices in zip(self._keys, self.series_indices, strict=True):
            noise = self._build_group_noise(key, indices, terms.scales, values)
            median = float(np.median(terms.scales[indices]))
            factors = terms.scales[indices] / median if np.ptp(terms.scales[indices]) else 1.0
            result.append(replace(noise, scale=noise.scale * median, scale_factors=factors))
        return tuple(result)

    def compute_terms(self, values: np.ndarray, derivatives: np.ndarray, paths: np.ndarray) -> ValueTerms:
        """`values` and their `derivatives` are shaped (runs, symbols), and `paths` is at the table's rows."""
        data = self.compiled.data
        outputs = self.compiled.integrator.evaluate_outputs(
            values, derivatives, paths, self._output_rows, self._output_indices
        )
        predicted, jacobian = outputs[::2, 0], outputs[::2, 1:].copy()
        costs, by_log_scale, residuals, scale_information = np.zeros((4, len(data)))
        if not self.fits_noise:
            for noise, indices in zip(self.hyperparameters.noise, self.series_indices, strict=True):
                costs[indices], _, residuals[indices], by_prediction = noise.compute_costs(
                    predicted[indices], data[indices]
                )
                jacobian[indices] *= by_prediction[:, None]
            scales, zeros = np.ones(len(data)), np.zeros_like(jacobian)
            return ValueTerms(predicted, scales, costs, residuals, jacobian, zeros, by_log_scale, scale_information)
        scales, log_scale_jacobian = outputs[1::2, 0] * self._run_factors, outputs[1::2, 1:] / outputs[1::2, :1]
        for key, indices in self._groups.items():
            noise, pair = self._build_group_noise(key, indices, scales, values), (predicted[indices], data[indices])
            costs[indices], by_log_scale[indices], residuals[indices], by_prediction = noise.compute_costs(*pair)
            jacobian[indices] *= by_prediction[:, None]
            scale_information[indices] = noise.compute_scale_information(pair[0])
            if (floor_index := key[2]) is not None:
                by_log_floor = noise.differentiate_by_log_floor(*pair)
                jacobian[indices, floor_index], log_scale_jacobian[indices, floor_index] = by_log_floor
        return ValueTerms(
            predicted, scales, costs, residuals, jacobian, log_scale_jacobian, by_log_scale, scale_information
        )

    def evaluate(
        self,
        coordinates: np.ndarray,
        tolerance: float = SEARCH_TOLERANCE,
        limits: np.ndarray | None = None,
        *,
        is_start: bool = False,
    ) -> Point | None:
        """Return the point with its closed forms solved within `limits`, or None if the cost is undefined there."""
        self.evaluation_count += 1
        compiled = self.compiled
        values, derivatives = compiled.to_run_values(coordinates)
        max_step_count = 3000 if tolerance >= SEARCH_TOLERANCE else 100_000
        paths = compiled.integrator.integrate(values, derivatives, tolerance, max_steps=max_step_count)
        terms = self.compute_terms(values, derivatives, paths)
        for is_factor in (True, False) if self.fits_noise else ():
            forms = self._closed_forms
            symbols = forms.factor_symbols if is_factor else forms.scale_symbols
            if symbols.max() >= 0 and math.isfinite(terms.costs.sum()):
                if is_factor:
                    shifts = forms.solve_factors(terms.residuals, terms.jacobian, terms.scales, is_start)
                else:
                    shifts = forms.solve_noise_scales(terms.residuals)
                coordinates = coordinates.copy()
                coordinates[self.space.index_by_run[0]] += np.where(np.isfinite(shifts), shifts, 0.0)
                coordinates = coordinates.clip(*(self.limits if limits is None else limits))
                terms = self.compute_terms(*compiled.to_run_values(coordinates), paths)
        return self.assemble_point(coordinates, terms, paths)

    def apply_weights(self, terms: ValueTerms) -> ValueTerms:
        """Return `terms` as they enter the objective: tempered, and as innovations if the noise is AR(1)."""
        if (weights := self._weights) is not None:
            terms = replace(
                terms,
                costs=terms.costs * weights**2,
                residuals=terms.residuals * weights,
                jacobian=terms.jacobian * weights[:, None],
                by_log_scale=terms.by_log_scale * weights**2,
                scale_information=terms.scale_information * weights**2,
            )
        if (autocorrelations := self.hyperparameters.autocorrelations) is not None:
            terms = self.whiten_ar1_terms(terms, autocorrelations, np.sqrt(1 - autocorrelations**2))
        return terms

    def whiten_ar1_terms(
        self, terms: ValueTerms, autocorrelations: np.ndarray, innovation_sds: np.ndarray
    ) -> ValueTerms:
        columns = np.c_[terms.residuals, terms.jacobian]
        for indices, rho, sd in zip(self.series_indices, autocorrelations, innovation_sds, strict=True):
            is_run_start = np.diff(self.compiled.runs[indices], prepend=-1) != 0
            columns[indices] = whiten_ar1(columns[indices], is_run_start, rho) * math.sqrt(1 - rho**2) / sd
        return replace(terms, costs=columns[:, 0] ** 2 / 2, residuals=columns[:, 0], jacobian=columns[:, 1:])

    def assemble_point(self, coordinates: np.ndarray, terms: ValueTerms, paths: np.ndarray) -> Point | None:
        weighted = self.apply_weights(terms)
        # Far from the optimum, the observed information on a scale that is too small keeps its step in bounds.
        scale_information = weighted.scale_information - np.minimum(weighted.by_log_scale, 0.0)
        cost, gradient, curvature = self.sum_terms(coordinates, replace(weighted, scale_information=scale_information))
        is_finite = math.isfinite(cost + gradient.sum() + curvature.trace())
        return Point(coordinates, cost, gradient, curvature, terms, paths) if is_finite else None

    def sum_terms(self, coordinates: np.ndarray, terms: ValueTerms) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the cost, its gradient and its curvature, with the constants' priors."""
        cost, gradient, prior_curvature = self.space.evaluate_prior(coordinates)
        curvature, index_by_run = np.diag(prior_curvature), self.space.index_by_run
        scale_rows = terms.log_scale_jacobian * np.sqrt(terms.scale_information)[:, None]
        # Run by run where they have parameters of their own, or the work would grow as the runs cubed.
        has_run_parameters = len(self.space) > len(self.space.symbols)
        ends = (
            np.searchsorted(self.compiled.runs, np.arange(len(index_by_run) + 1)) if has_run_parameters else [0, None]
        )
        for indices, rows in zip(index_by_run, map(slice, ends, ends[1:]), strict=False):
            jacobian = terms.jacobian[rows]
            gradient[indices] += (
                terms.residuals[rows] @ jacobian + terms.by_log_scale[rows] @ terms.log_scale_jacobian[rows]
            )
            curvature[indices[:, None], indices] += jacobian.T @ jacobian + scale_rows[rows].T @ scale_rows[rows]
        return cost + float(terms.costs.sum()), gradient, curvature

    @property
    def work(self) -> float:
        """Done so far, in units of roughly a second. Unlike the time, it is the same on every machine."""
        integrator = self.compiled.integrator
        per_step = 3e-7 + 1e-8 * integrator.state_count * (1 + integrator.direction_count)
        per_evaluation = 4e-4 + 1e-8 * len(self.compiled.data) * len(self.space)
        return integrator.step_count * per_step + self.evaluation_count * per_evaluation
