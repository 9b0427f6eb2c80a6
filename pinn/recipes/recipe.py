"""The settings of a published training method."""

from __future__ import annotations

from dataclasses import dataclass

from dynamics.errors import InputError
from dynamics.runtime.settings import check_choice, check_integer, check_positive

ACTIVATIONS = ("tanh", "sigmoid", "sin")
WEIGHTINGS = ("even", "tangent-kernel", "self-adaptive", "residual-based", "causal")
RESIDUALS = ("pointwise", "variational", "none")
_RANGES = {  # the upper limits only reject typing errors that would exhaust memory or time
    "depth": (1, 32),
    "width": (1, 1024),
    "epochs": (1, 10**8),
    "lbfgs_steps": (0, 10**7),
    "points": (10, 100_000),
    "windows": (1, 1000),
}


@dataclass(frozen=True)
class Recipe:
    """One network for the states and one for each varying parameter, trained by Adam on the data and ODE residuals."""

    depth: int = 3  # hidden layers
    width: int = 32
    activation: str = "tanh"
    epochs: int = 10_000  # full-batch steps of Adam, summed over windows when marching
    learning_rate: float = 1e-3
    lbfgs_steps: int = 0  # after Adam
    points: int = 100  # the minimum number of collocation points in a window, its data rows included
    residual: str = "pointwise"  # "none" trains on the data alone, and solves for the parameters afterwards
    weighting: str = "even"
    windows: int = 1  # per run, each with a separate state network, joined by interface conditions (XPINN)
    marching: bool = False  # train the windows sequentially, each from the weights of the previous one
    device: str = "cpu"  # the torch device

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            check_integer(name, getattr(self, name), low, high)
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("weighting", self.weighting, WEIGHTINGS)
        check_choice("residual", self.residual, RESIDUALS)
        check_positive("learning_rate", self.learning_rate)
        if self.marching and self.windows == 1:
            raise InputError("marching needs more than one window. Set windows to 2 or more.")
        if self.residual == "none" and self.weighting != "even":
            raise InputError(f"{self.weighting} weighting acts on the residual, so residual cannot be 'none'.")
