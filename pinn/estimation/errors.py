"""The errors that pass between the solvers and the code that calls them."""

import numpy as np

from dynamics.errors import FitError, InputError


class UnsupportedFeatureError(InputError):
    """A solver was given a model that only another solver can fit."""


class RefitError(FitError):
    """The equations blow up on the way from a warm start."""


REFIT_ERRORS = (RefitError, np.linalg.LinAlgError)
