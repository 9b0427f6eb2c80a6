"""An iterate of the optimisation: the vector of unknowns, and the hyperparameters of its loss."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from dynamics.observation.noise_model import NoiseModel
from pinn.estimation.curve_prior import CurvePrior
from pinn.estimation.splines import SoftClip, SplineCurve, refine_coefficients
from pinn.solvers.collocation.layout import Layout
from pinn.solvers.collocation.mesh import Mesh, Points
from pinn.solvers.collocation.problem import CollocationProblem

# Down to this many times below its magnitude, a state's equation holds tightly enough without a local scale.
_MAX_SCALE_RATIO = 100.0


@dataclass(frozen=True)
class Iterate:
    layout: Layout
    vector: np.ndarray
    noise: tuple[NoiseModel, ...]  # one for each series
    priors: Mapping[int, CurvePrior]  # with the keys of `layout.curves`
    state_magnitudes: np.ndarray
    parameter_magnitudes: np.ndarray  # (symbols,)
    # By symbol index: each constant that is held fixed, and the curves that it is confounded with.
    held_constants: Mapping[int, Collection[int]] = field(default_factory=dict)
    fixed_indices: tuple[int, ...] = ()  # the parameters that are fixed, as along a profile
    # The ratio of autocorrelated noise, on the slow scales of a curve, to its sd: one for all series, or one for each.
    tempering: np.ndarray | float = 1.0
    scales_by_growth: bool = False  # once a formula has replaced a curve

    @property
    def problem(self) -> CollocationProblem:
        return self.layout.problem

    @property
    def nodes(self) -> np.ndarray:
        """Shaped (nodes, states)."""
        return self.layout.get_nodes(self.vector)

    @property
    def parameters(self) -> np.ndarray:
        """The constants and the curves' offsets."""
        return self.layout.get_parameters(self.vector)

    @cached_property
    def relative_noise(self) -> np.ndarray:
        """Each series' noise sd over its magnitude."""
        return self.problem.observations.compute_relative_noise(self.noise)

    @cached_property
    def min_relative_noise(self) -> float:
        return self.problem.observations.compute_min_relative_noise(self.noise)

    def evaluate_arguments(self, points: Points) -> list[np.ndarray]:
        """Return the arguments of the problem's formulas at `points`."""
        return self.layout.evaluate_arguments(self.vector, points)[0]

    def get_spline(self, symbol_index: int) -> SplineCurve:
        """Return the curve of a symbol that is in `layout.curves`."""
        layout = self.layout
        coefficients = layout.get_coefficients(self.vector)[:, layout.get_curve_number(symbol_index)]
        offset = float(self.parameters[self.problem.index_by_run[0, symbol_index]])
        return SplineCurve(layout.mesh.cells, offset, coefficients, layout.curves[symbol_index])

    def predict(self) -> np.ndarray:
        """Return the observables, shaped (rows, series)."""
        return self.problem.observables.evaluate(self.evaluate_arguments(self.layout.mesh.row_points))

    def compute_prior_rows(self, vector: np.ndarray) -> np.ndarray:
        """Return the derivative and the value of each constant's prior residual, shaped (priors, 1, 2)."""
        return self.problem.parameters.compute_prior_residuals(self.layout.get_parameters(vector))[:, None]

    def compute_local_scales(self) -> np.ndarray:
        """Return the magnitude that each state's ODE residual is relative to, shaped (windows, states).

        Under noise that shrinks with the value, a state is resolved however small it gets.
        """
        mesh, magnitudes = self.layout.mesh, self.state_magnitudes
        scales = magnitudes[None].repeat(mesh.window_count, axis=0)
        min_scales = _MAX_SCALE_RATIO * (magnitudes * min(self.min_relative_noise / self.relative_noise.min(), 1.0))
        if (min_scales < magnitudes).any():
            window_maxima = np.abs(self.nodes[mesh.nodes]).max(axis=1)
            scales = np.clip(_MAX_SCALE_RATIO * window_maxima, min_scales, magnitudes)
        return np.minimum(scales, self._compute_growth_scales()) if self.scales_by_growth else scales

    def _compute_growth_scales(self) -> np.ndarray:
        """Return upper limits on the local scales, from the running maximum of each state.

        A formula that is large before the first measurement makes a fitted initial state many decades smaller than the
        peak. A residual that is negligible beside the peak would then start the growth, and a simulation would differ.
        """
        mesh = self.layout.mesh
        relative = np.abs(self.nodes[mesh.nodes]) / self.state_magnitudes
        min_initial = relative[mesh.run_starts[:-1], 0][:, ~self.problem.has_initial_value].min(initial=1.0)
        maxima_by_run = np.split(relative.max(axis=1), mesh.run_starts[1:-1])
        running_maxima = np.vstack([np.maximum.accumulate(maxima) for maxima in maxima_by_run])
        floor = max(min_initial, np.finfo(float).eps)
        return np.asarray(_MAX_SCALE_RATIO * np.maximum(running_maxima, floor) * self.state_magnitudes)

    def evaluate_observables(self, points: Points, states: np.ndarray) -> np.ndarray:
        """Return the observables at `points`, with `states` (points, states) in place of the networks' values."""
        arguments = self.evaluate_arguments(points)
        return self.problem.observables.evaluate([arguments[0], *states.T, *arguments[1 + states.shape[1] :]])

    def sample_parameters(self) -> np.ndarray:
        """Return the parameters, shaped (collocation points, symbols)."""
        return self.layout.evaluate_parameters(self.vector, self.layout.mesh.collocation_points)

    def with_vector(self, vector: np.ndarray) -> Iterate:
        """Return the iterate at another point. It shares the cached noise scales, which do not depend on the point."""
        other = object.__new__(Iterate)
        vars(other).update(
            vars(self), vector=vector, relative_noise=self.relative_noise, min_relative_noise=self.min_relative_noise
        )
        return other

    def with_fitted_magnitudes(self) -> Iterate:
        """Return the iterate with the magnitudes of its own states and parameters, in place of earlier estimates."""
        problem = self.problem
        state_maxima = np.abs(self.nodes).max(axis=0)
        parameter_rms = np.sqrt(np.mean(self.sample_parameters() ** 2, axis=0))
        floors = 1e-3 * problem.state_magnitudes
        if (state_maxima < floors).any():
            # A tiny state that is observed through a large factor must satisfy its equation at its own scale.
            jacobian = problem.observables.evaluate_jacobian(self.evaluate_arguments(self.layout.mesh.row_points))
            relative_jacobian = jacobian[:, :, : len(state_maxima)] / problem.data_magnitudes[:, None]
            floors = floors / np.maximum(floors * np.abs(relative_jacobian).max(axis=(0, 1)), 1.0)
        return replace(
            self,
            state_magnitudes=np.maximum(state_maxima, floors),
            parameter_magnitudes=np.maximum(parameter_rms, 1e-3 * problem.parameter_magnitudes),
        )

    def with_problem(self, problem: CollocationProblem) -> Iterate:
        """Return the same vector and windows, for other data or formulas over the same runs."""
        mesh = self.layout.mesh
        return replace(self, layout=Layout(Mesh(problem, mesh.edges, mesh.cells), self.layout.curves))

    def with_ramps(self, relative_width: float) -> Iterate:
        return self.with_problem(self.problem.with_ramps(relative_width))

    def split_windows(self, split_counts: np.ndarray, *, halve_cells: bool = False) -> Iterate:
        """Return the same states and curves, with each window split into `split_counts` equal parts."""
        mesh = self.layout.mesh
        nodes, coefficients, parameters = self.layout.split(self.vector)
        cells, priors = mesh.cells, self.priors
        if halve_cells:
            cells = cells.with_halved_cells()
            coefficients = np.apply_along_axis(refine_coefficients, 0, coefficients)
            priors = {index: prior.with_basis(cells) for index, prior in priors.items()}
        finer = mesh.split_windows(split_counts, cells)
        vector = np.r_[mesh.interpolate_nodes(finer, nodes).ravel(), coefficients.ravel(), parameters]
        return replace(self, layout=Layout(finer, self.layout.curves), vector=vector, priors=priors)

    def with_curves(self, priors: Mapping[int, CurvePrior]) -> Iterate:
        """Return the iterate with curves for the symbols in `priors` only, each clipped to suit its magnitude."""
        problem, layout = self.problem, self.layout
        nodes, coefficients, parameters = layout.split(self.vector.copy())
        offset_indices = problem.index_by_run[0]
        # A curve's control points are its clipped coefficients, which approximate its values.
        control_points = {index: np.full(len(coefficients), parameters[offset_indices[index]]) for index in priors}
        for curve_number, (index, clip) in enumerate(layout.curves.items()):
            control_points[index] = clip.apply(parameters[offset_indices[index]] + coefficients[:, curve_number])
            parameters[offset_indices[index]] = control_points[index].mean()
        clips, new_coefficients = {}, np.empty((len(coefficients), len(priors)))
        for curve_number, index in enumerate(priors):
            low, high = problem.minimum[index], problem.maximum[index]
            clips[index] = SoftClip.from_bounds(low, high, self.parameter_magnitudes[index])
            raw = clips[index].invert(control_points[index])
            parameters[offset_indices[index]] = raw.mean()
            new_coefficients[:, curve_number] = raw - raw.mean()
        vector = np.r_[nodes.ravel(), new_coefficients.ravel(), parameters]
        return replace(self, layout=Layout(layout.mesh, clips), vector=vector, priors=dict(priors))
