"""The neural right-hand side, trained under a linear multistep loss."""

from discover.network.learning import learn
from discover.network.recipe import Recipe
from discover.network.result import DenoisedRun, LearnedNoise, LearnedSystem

__all__ = ["LearnedSystem", "LearnedNoise", "Recipe", "DenoisedRun", "learn"]
