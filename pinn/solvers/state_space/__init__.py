"""The state-space solver: a Kalman filter along linearised steps, for equations whose states are measured.

It compiles nothing for a right-hand side, so a fit takes milliseconds. `StateSpaceSolver` fits an `EstimationProblem`.
Discovery fits its candidates with the other names below, and imports no module from inside this package.
"""

from pinn.solvers.state_space.gauss_newton import InnovationRegression, fit_right_hand_side
from pinn.solvers.state_space.kalman import KalmanFilter
from pinn.solvers.state_space.kernels import STAGE_FRACTIONS
from pinn.solvers.state_space.mesh import Mesh, Trajectory
from pinn.solvers.state_space.posterior import FilterPosterior
from pinn.solvers.state_space.process_noise import FilterNoise
from pinn.solvers.state_space.solver import StateSpaceSolver
from pinn.solvers.state_space.steps import LinearizedSteps

__all__ = [
    "STAGE_FRACTIONS",
    "FilterNoise",
    "FilterPosterior",
    "InnovationRegression",
    "KalmanFilter",
    "LinearizedSteps",
    "Mesh",
    "StateSpaceSolver",
    "Trajectory",
    "fit_right_hand_side",
]
