"""Known equations in; states and parameter curves out."""

from pinn import methods
from pinn.fitting import fit
from pinn.recipes.recipe import Recipe
from pinn.result import Curve, Fit

__all__ = ["Curve", "Fit", "Recipe", "fit", "methods"]
