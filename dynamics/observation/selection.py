"""Which noise the residuals of a fit show: its distribution, its floor, and whether runs differ in its scale."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dynamics.observation.autocorrelation import append_to_basis
from dynamics.observation.noise_model import NoiseModel
from dynamics.statistics.estimates import compute_covering_variance

# The penalties are in deviance.
SWITCH_PENALTY = 6.0  # odds of 20 to 1 against additive noise
_FITTED_PENALTIES = {"lognormal": 2.0, "poisson": -2.0}  # Akaike's, for one parameter more or fewer
_FLOOR_PENALTY = 4.0  # purely proportional noise gains as much about once in forty tables
_MAX_REFIT_GAIN = 30.0  # about the most that refitting under the right noise wins back

MIN_INFORMATIVE_ROW_COUNT = 30  # the residuals of fewer rows cannot reveal a wrong noise or a poor optimum
_MIN_WIDE_RATIO = 5.0
_FLOORS_PER_DECADE = 2
_REFINED_FLOOR_FACTORS = 10.0 ** (np.linspace(1, -1, 9) / _FLOORS_PER_DECADE)
_INITIAL_RELATIVE_SD = 0.02
_SIGNIFICANCE_LEVEL = 1e-3  # of the test for scales that differ between runs


def select_noise_model(
    predicted: np.ndarray,
    data: np.ndarray,
    quantisation_sd: float = 0.0,
    is_censored: np.ndarray | None = None,
    fitted_kind: str = "normal",
) -> NoiseModel:
    """Return additive noise, unless the data prefer proportional noise or, if they are integers, Poisson noise.

    `predicted` was fitted under `fitted_kind`.
    """
    candidates = [NoiseModel("normal", float(np.abs(data).max()) or 1.0, is_censored=is_censored)]
    if data.any():
        candidates.append(estimate_combined_noise(predicted, data, quantisation_sd, is_censored))
    is_count = is_censored is None and is_count_data(data)
    if is_count and predicted.min() > -1:
        candidates.append(NoiseModel("poisson", 0.0))
    penalties = {fitted_kind: _FITTED_PENALTIES.get(fitted_kind, 0.0), "normal": 0.0}

    def compute_score(noise: NoiseModel) -> float:
        return compute_comparable_deviance(noise, predicted, data, is_count) + penalties.get(noise.kind, SWITCH_PENALTY)

    return min((noise.estimate_scale(predicted, data, len(data)) for noise in candidates), key=compute_score)


def compute_comparable_deviance(noise: NoiseModel, predicted: np.ndarray, data: np.ndarray, is_count: bool) -> float:
    """Return the deviance such that, if `data` are counts, a continuous noise compares with a discrete one."""
    deviance = noise.compute_deviance(predicted, data)
    if is_count and not noise.distribution.is_count:
        # A density that peaks above 1 would win on every zero, though no integer is more than certain.
        deviance -= 2 * float(noise.compute_costs(predicted, data).negative_log_densities.clip(max=0).sum())
    return deviance


def get_fitted_penalty(noise: NoiseModel) -> float:
    """Return the penalty in deviance against additive noise, once a fit under `noise` has been made."""
    return _FITTED_PENALTIES.get(noise.kind, 0.0)


def propose_growing_noises(noise: NoiseModel, predicted: np.ndarray, data: np.ndarray) -> dict[str, NoiseModel]:
    """Return, by kind, the noises that would weight the values unlike `noise` and are not clearly wrong."""
    if not has_wide_range(data):
        return {}
    candidates = []
    if data.min() > 0:
        candidates.append(
            NoiseModel("lognormal", _INITIAL_RELATIVE_SD, 0.1 * data.min(), is_censored=noise.is_censored)
        )
    if is_count_data(data) and noise.is_censored is None:
        candidates.append(NoiseModel("poisson", 0.0))
    # Values that stay positive, though the noise is as large as they are, cannot have that noise.
    is_implausible = data.min() > 0 and np.sum(data < noise.compute_sd(data)) > 3
    max_deviance = noise.compute_deviance(predicted, data) + _MAX_REFIT_GAIN
    if is_implausible or len(data) < MIN_INFORMATIVE_ROW_COUNT:
        max_deviance = np.inf
    return {
        candidate.kind: candidate
        for candidate in candidates
        if candidate.kind != noise.kind
        and not candidate.estimate_scale(predicted, data, len(data)).compute_deviance(predicted, data) > max_deviance
    }


def has_wide_range(data: np.ndarray) -> bool:
    """Over a narrow range, all kinds of noise weight the values about alike."""
    return bool(np.abs(data).max() > _MIN_WIDE_RATIO * np.abs(data).min())


def is_count_data(data: np.ndarray) -> bool:
    return bool(data.min() >= 0 and not (data % 1).any())


def list_noise_floors(data: np.ndarray, quantisation_sd: float) -> tuple[np.ndarray, float]:
    """Return the candidate floors of proportional noise, descending, and `quantisation_sd` allowing for zeros."""
    magnitudes = np.abs(data[data != 0]) if data.any() else np.ones(1)
    if len(magnitudes) < len(data):  # a zero is only known to be less than the least value that was written
        quantisation_sd = max(quantisation_sd, float(magnitudes.min()) / 12**0.5)
    top, bottom = np.log10(magnitudes.max()), np.log10(magnitudes.min())
    return 10.0 ** np.arange(top + 0.5, max(bottom - 1, top - 30), -1 / _FLOORS_PER_DECADE), quantisation_sd


def estimate_combined_noise(
    predicted: np.ndarray, data: np.ndarray, quantisation_sd: float, is_censored: np.ndarray | None
) -> NoiseModel:
    """Return proportional noise that turns additive below the maximum-likelihood floor."""
    floors, quantisation_sd = list_noise_floors(data, quantisation_sd)
    if is_censored is not None:
        predicted, data = predicted[~is_censored], data[~is_censored]

    def scan_floors(floors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        column = floors[:, None]
        scales = np.sqrt(np.mean((np.arcsinh(predicted / column) - np.arcsinh(data / column)) ** 2, axis=1))
        costs = len(data) * np.log(scales + 1e-300) + np.log(np.hypot(data, column)).sum(axis=1)
        return scales, np.where(scales * floors >= quantisation_sd, costs, np.inf)

    scales, costs = scan_floors(floors)
    costs[:-1] += _FLOOR_PENALTY / 2  # the last floor is as good as none
    if 0 < (best := costs.argmin()) < len(floors) - 1:
        floors = floors[best] * _REFINED_FLOOR_FACTORS
        scales, costs = scan_floors(floors)
        if 0 < (best := costs.argmin()) < len(floors) - 1 and np.isfinite(costs[best + 1]):
            # The vertex of a parabola. On a grid, alternating with the fit would stall short of the optimum.
            before, at, after = costs[best - 1 : best + 2]
            shift = (before - after) / (2 * (before - 2 * at + after) + 1e-300)
            floors[best] *= (floors[best + 1] / floors[best]) ** shift
            scales[best] = scan_floors(floors[[best]])[0][0]
    return NoiseModel("lognormal", float(scales[best]) or 1.0, float(floors[best]), is_censored=is_censored)


def compute_variances_over_floors(
    residuals: np.ndarray, sds: np.ndarray, data: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the variances of sums of the noise with these `weights` (rows, sums), averaged over its floor.

    A few rows seldom determine the floor. `residuals` are in units of the selected `sds`, and `weights` span the
    fitted directions, so each floor is weighted by its restricted likelihood.
    """
    columns, residual_dof = append_to_basis(weights, residuals)
    if residual_dof < 4 or not residuals.any() or not has_wide_range(data):
        return np.asarray(np.sum(weights**2, axis=0))
    magnitudes = np.abs(data[data != 0])
    sd_ratios = np.hypot(data, np.geomspace(magnitudes.min() / 3, 10 * magnitudes.max(), 12)[:, None]) / sds
    pivots = np.abs(np.linalg.qr(columns / sd_ratios[:, :, None]).R.diagonal(axis1=1, axis2=2)) + 1e-300
    costs = residual_dof * np.log(pivots[:, -1]) + np.log(pivots[:, :-1]).sum(axis=1) + np.log(sd_ratios).sum(axis=1)
    variances = pivots[:, -1:] ** 2 / residual_dof * sd_ratios**2 @ weights**2
    return compute_covering_variance(np.exp(costs.min() - costs), variances)


def with_run_scales(noise: NoiseModel, predicted: np.ndarray, data: np.ndarray, run_index: np.ndarray) -> NoiseModel:
    """Return `noise` with a scale factor for each run if Bartlett's test finds that they differ, or else `noise`.

    The test uses the differences between rows, so that a run is not called noisy for lying off the model.
    """
    from scipy.special import chdtri  # slow to load, and input errors must not wait for it

    is_within_run = np.diff(run_index) == 0
    squared_differences = np.diff(noise.whiten(predicted, data)[0])[is_within_run] ** 2
    # Adjacent differences share a value, so three of them have two degrees of freedom.
    runs, run_count = run_index[1:][is_within_run], run_index.max() + 1
    squares = np.bincount(runs, squared_differences, run_count) * 2 / 3
    dofs = np.bincount(runs, None, run_count) * 2 / 3
    is_tested = (dofs > 2) & (squares > 0)
    if is_tested.sum() < 2:
        return noise
    tested_squares, tested_dofs = squares[is_tested], dofs[is_tested]
    mean_log_variance = np.average(np.log(tested_squares / tested_dofs), weights=tested_dofs)
    statistic = tested_dofs.sum() * (np.log(tested_squares.sum() / tested_dofs.sum()) - mean_log_variance)
    if statistic < chdtri(is_tested.sum() - 1, _SIGNIFICANCE_LEVEL) * (1 + np.mean(1 / tested_dofs) / 3):
        return noise
    return replace(noise, scale_factors=np.sqrt((squares / np.exp(mean_log_variance) + 1) / (dofs + 1))[run_index])
