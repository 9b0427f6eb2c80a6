from dataclasses import replace

import numpy as np
import pytest

from discover.symbolic.standard_shapes import get_hill_shape
from discover.symbolic.system import TermSystem
from discover.symbolic.terms import Factor, Term
from discover.trajectories.fitting import fit_system_and_noise
from discover.trajectories.linearization import SystemLinearization
from discover.trajectories.mesh import Mesh
from discover.trajectories.right_hand_side import linearize_system
from discover.trajectories.smoothing import smooth
from dynamics.observation.variance_components import ADDITIVE, PROPORTIONAL
from pinn.solvers.state_space.kernels import BUTCHER_MATRIX

DECAY = TermSystem.from_equations([{Term((1, 0)): -1.0}], {})


def build_mesh(times, values):
    return Mesh.from_table(times, np.zeros(len(times), int), values[:, None])


def test_collocation_step_has_order_six():
    errors = []
    for step in (0.4, 0.2):
        times = step * np.arange(8)
        errors.append(abs(linearize_system(DECAY, smooth(build_mesh(times, np.exp(-times)))[0]).defects[0, 0]))
    assert np.log2(errors[0] / errors[1]) == pytest.approx(7, abs=0.4)


@pytest.mark.parametrize("kind", [ADDITIVE, PROPORTIONAL])
def test_noise_kind_and_scale_are_estimated(kind):
    times = np.linspace(0, 4, 400)
    clean = np.exp(-0.7 * times)
    values = clean + 0.03 * np.random.default_rng(0).normal(size=400) * (clean if kind == PROPORTIONAL else 1)
    with np.errstate(all="ignore"):
        fit = fit_system_and_noise(DECAY, *smooth(build_mesh(times, values)))
    assert not fit.lack_of_fit.any()
    assert np.sqrt(fit.noise.components.levels[kind, 0]) == pytest.approx(0.03, rel=0.1)
    assert abs(fit.system.coefficients[0] + 0.7) < 3 * np.sqrt(fit.covariance[0, 0])


@pytest.mark.parametrize("has_process_noise", [False, True])
def test_interpolated_regression_matches_exact_whitening(has_process_noise):
    times = np.linspace(0, 4, 300)
    trajectory, noise = smooth(build_mesh(times, np.exp(-times) + 0.01 * np.random.default_rng(0).normal(size=300)))
    noise = noise if has_process_noise else noise.remove_process_noise(0)
    whiten, innovations = linearize_system(DECAY, trajectory).build_marginal_model(noise, 0)
    regression = SystemLinearization(DECAY, trajectory, noise, is_autonomous=True).build_regression(0)
    assert regression.points.shape[1] < 150
    x, sampled_x = trajectory.points[:1], regression.points[:1]
    expected = whiten(-0.9 * x**1.1 + x)[:, 0] + innovations
    residuals = regression.whiten(-0.9 * sampled_x**1.1)[:, 0] - regression.target
    assert residuals @ residuals == pytest.approx(expected @ expected, rel=1e-3)


def test_step_sensitivities_match_finite_differences():
    saturating = Factor(get_hill_shape(None, True), (0,))
    system = TermSystem.from_equations(
        [{Term((1, 0)): -1.0, Term((0, 0), (saturating,)): 0.4}], {saturating: np.array([0.5, 2.0])}
    )
    times = np.linspace(0, 2, 6)
    fit = fit_system_and_noise(system, *smooth(build_mesh(times, 1 / (1 + times) + 0.2)))
    # The derivatives are exact on a trajectory whose stage values solve the collocation equations.
    trajectory = fit.trajectory
    for _ in range(4):
        linear = linearize_system(fit.system, trajectory)
        derivatives = np.einsum("kij,kj->ki", linear.stage_inverses, linear.forcing).reshape(trajectory.stages.shape)
        stages = linear.reference[:, None] + trajectory.mesh.steps[:, None, None] * (BUTCHER_MATRIX @ derivatives)
        trajectory = replace(trajectory, nodes=linear.reference, stages=stages)
    steps = linearize_system(fit.system, trajectory)
    increments = steps.increments
    for index, perturbation in enumerate(1e-6 * np.eye(fit.system.parameter_count)):
        forward, backward = (
            linearize_system(fit.system.apply_step(sign * perturbation), trajectory).defects for sign in (1, -1)
        )
        assert increments[:, :, index] == pytest.approx((forward - backward) / 2e-6, rel=1e-4, abs=1e-8)
    perturbed = replace(
        trajectory, mesh=replace(trajectory.mesh, values=trajectory.mesh.values + 1e-6), nodes=trajectory.nodes + 1e-6
    )
    differences = (linearize_system(fit.system, perturbed).defects - steps.defects) / 1e-6 + 1
    assert steps.transitions[:-1, 0] == pytest.approx(differences[:-1], rel=1e-4)
