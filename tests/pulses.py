"""Pulse formulas and their exact integrals from 0 to END. z is a state with z' = 1, c is CENTRE and w is WIDTH."""

import numpy as np
from scipy.special import beta, i0e

END_TIME, CENTRE, WIDTH = 240.0, 171.3, 0.01
_DAILY_AREA = 10 * 24 * np.arccos(0.99) / np.pi
_GAUSSIAN_AREA = WIDTH * np.sqrt(np.pi)

PULSES = {
    "daily": ("step(sin(2*pi*t/24) - 0.99)", _DAILY_AREA),
    "daily with a fitted phase": ("step(sin(2*pi*(t - w)/24) - 0.99)", _DAILY_AREA),
    "daily by a clock state": ("step(sin(2*pi*z/24) - 0.99)", _DAILY_AREA),
    "daily and smooth": ("exp(5000*(sin(2*pi*t/24) - 1))", END_TIME * i0e(5000)),
    "daily power": ("sin(pi*t/24)^1000", END_TIME * beta(500.5, 0.5) / np.pi),
    "window in time": ("step(t - c)*step(c + w - t)", WIDTH),
    "Gaussian": ("exp(-(t - 171.3)^2/1e-4)", _GAUSSIAN_AREA),
    "broad Gaussian": ("exp(-((t - c)/12)^2)", 12 * np.sqrt(np.pi)),
    "fitted Gaussian": ("exp(-((t - c)/w)^2)", _GAUSSIAN_AREA),
    "Gaussian of a state": ("exp(-((z - c)/w)^2)", _GAUSSIAN_AREA),
    "zero at its centre": ("((t - c)/w)^2*exp(-((t - c)/w)^2)", _GAUSSIAN_AREA / 2),
    "gamma": ("step(t - c)*(t - c)/w*exp(-(t - c)/w)", WIDTH),
    "Lorentzian": (
        "1/(1 + ((t - c)/w)^2)",
        WIDTH * (np.arctan((END_TIME - CENTRE) / WIDTH) + np.arctan(CENTRE / WIDTH)),
    ),
    "two sigmoids": ("tanh((z - c)/w) - tanh((z - c - 5*w)/w)", 10 * WIDTH),
    "tent": ("max(0, 1 - abs(t - c)/w)", WIDTH),
    "two kinks in a state": ("max(0, z - c)*max(0, c + w - z)/w^2", WIDTH / 6),
    "window on a state": ("step(z - 1)*step(1.001 - z)", 0.001),
    "fitted window on a state": ("step(z - c)*step(c + w - z)", WIDTH),
    "grazing a threshold": ("step(1 - ((z - c)/w)^2)", 2 * WIDTH),
}
