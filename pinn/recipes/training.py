"""Training by Adam and then L-BFGS, on all windows together or on one window after another."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import torch

from dynamics.runtime.deadline import Deadline
from dynamics.runtime.progress import Progress
from dynamics.runtime.settings import check_device
from pinn.recipes.collocation import Collocation
from pinn.recipes.conversion import convert_to_fit
from pinn.recipes.loss import LossTerms
from pinn.recipes.networks import RecipeNetworks
from pinn.recipes.recipe import Recipe
from pinn.recipes.weighting import Causal, ResidualBased, SelfAdaptive, TangentKernel, Weighting
from pinn.result import Fit
from pinn.solvers.collocation.problem import CollocationProblem

_PROGRESS_STAGE = "Training the networks"
_DEADLINE_CHECK_INTERVAL = 50  # optimiser steps, which take a fraction of a second


def train_recipe(
    problem: CollocationProblem,
    recipe: Recipe,
    seed: int,
    budget: float | None,
    progress: Progress,
    checkpoint_epochs: Sequence[int] = (),
) -> Iterator[Fit]:
    """Yield the best fit so far after each of `checkpoint_epochs`, and at the end. `budget` is in seconds."""
    check_device(recipe.device)
    deadline = Deadline(budget)
    trainer = RecipeTrainer(problem, recipe, seed, deadline, progress)
    for epoch in trainer.run_epochs():
        if epoch in checkpoint_epochs and epoch < recipe.epochs:
            current_weights = trainer.copy_weights()
            trainer.restore_weights(trainer.best_weights)
            yield convert_to_fit(trainer.networks, trainer.step_count, False, deadline)
            trainer.restore_weights(current_weights)
    progress(_PROGRESS_STAGE, 1.0)
    yield convert_to_fit(trainer.networks, trainer.step_count, trainer.deadline_exceeded, deadline)


class RecipeTrainer:
    def __init__(self, problem: CollocationProblem, recipe: Recipe, seed: int, deadline: Deadline, progress: Progress):
        self.recipe, self.deadline, self.progress = recipe, deadline, progress
        # Freeing a block this large raises glibc's mmap threshold. Otherwise each epoch's arrays are returned to the
        # operating system, which doubles the cost of an epoch.
        np.empty(30_000_000, np.uint8)
        rng = np.random.default_rng(seed)
        self.collocation = collocation = Collocation(problem, recipe)
        self.terms = terms = LossTerms(collocation, recipe)
        self.networks = RecipeNetworks(collocation, recipe, rng)
        self.weights = [weight for weight in self.networks.parameters() if weight.numel()]

        to_tensor = self.networks.to_tensor
        kinds = to_tensor(terms.kinds)
        time_fractions = (collocation.points.times[terms.point_indices] - problem.start) / problem.span
        weightings: dict[str, Weighting] = {
            "tangent-kernel": TangentKernel(kinds, self.weights, rng),
            "self-adaptive": SelfAdaptive(kinds),
            "residual-based": ResidualBased(kinds),
            "causal": Causal(kinds, to_tensor(time_fractions)),
        }
        self.weighting = weightings.get(recipe.weighting)
        # With these, the loss is the sum of the mean square of each kind of term.
        self.uniform_term_weights = to_tensor(1 / np.bincount(terms.kinds)[terms.kinds])
        self.term_weights = self.uniform_term_weights
        self.is_active_term: torch.Tensor | None = None  # while marching, true up to the current window
        self.best_loss, self.best_weights = math.inf, self.copy_weights()
        self.step_count = 0
        self.deadline_exceeded = False

    def run_epochs(self) -> Iterator[int]:
        """Train, and yield the epoch count after each epoch. At the end, the networks hold `best_weights`."""
        recipe = self.recipe
        stage_count = int(self.collocation.index_in_run.max()) + 1 if recipe.marching else 1
        for stage in range(stage_count):
            if recipe.marching:
                self._advance_to_window(stage)
            adam = torch.optim.Adam(self.weights, recipe.learning_rate, fused=True)
            for epoch in range(recipe.epochs * stage // stage_count, recipe.epochs * (stage + 1) // stage_count):
                if epoch % _DEADLINE_CHECK_INTERVAL == 0 and not self._should_continue():
                    break
                self._compute_loss_and_gradient(update_weighting=True)
                adam.step()
                self.step_count += 1
                yield epoch + 1
            self.restore_weights(self.best_weights)
            self._run_lbfgs(math.ceil(recipe.lbfgs_steps / stage_count))

    def copy_weights(self) -> list[torch.Tensor]:
        return [weight.detach().clone() for weight in self.weights]

    def restore_weights(self, values: list[torch.Tensor]) -> None:
        for weight, value in zip(self.weights, values, strict=True):
            weight.detach().copy_(value)

    def _advance_to_window(self, window_index: int) -> None:
        """Freeze the other windows. Earlier ones stay in the loss, so that they still constrain the parameters."""
        index_in_run, to_tensor = self.collocation.index_in_run, self.networks.to_tensor
        term_windows = self.collocation.points.window_index[self.terms.point_indices]
        self.is_frozen = to_tensor(index_in_run != window_index)
        self.is_active_term = to_tensor(index_in_run[term_windows] <= window_index)
        if window_index > 0:  # start from the weights of the previous window
            for weight in self.networks.state_networks.parameters():
                weight.detach()[~self.is_frozen] = weight.detach().roll(1, 0)[~self.is_frozen]
        self.best_loss, self.best_weights = math.inf, self.copy_weights()

    def _run_lbfgs(self, max_steps: int) -> None:
        """Continue by L-BFGS. `term_weights` is not updated, since L-BFGS needs a fixed objective."""
        lbfgs = torch.optim.LBFGS(
            self.weights, history_size=30, tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe"
        )
        optimizer_state, initial_step_count = lbfgs.state[self.weights[0]], self.step_count
        # torch skips the curvature update of a step that changes the loss by under 1e-10, so the loss is scaled up.
        scale = 1e6 / (self.best_loss + 1e-100) if math.isfinite(self.best_loss) else 1.0
        while (remaining_steps := max_steps - optimizer_state.get("n_iter", 0)) and self._should_continue():
            previous_loss, batch_steps = self.best_loss, min(remaining_steps, _DEADLINE_CHECK_INTERVAL)
            lbfgs.param_groups[0].update(max_iter=batch_steps, max_eval=20 * batch_steps)
            lbfgs.step(lambda: self._compute_loss_and_gradient(update_weighting=False, scale=scale))
            self.step_count = initial_step_count + optimizer_state["n_iter"]
            if self.best_loss == previous_loss:
                break
        self.restore_weights(self.best_weights)

    def _compute_loss_and_gradient(self, *, update_weighting: bool, scale: float = 1.0) -> float:
        """Return the loss times `scale`, and store its gradient in each weight's `grad`.

        Adam's loss is not monotonic, so the weights with the lowest uniformly weighted loss are kept in `best_weights`.
        """
        terms = self.terms(*self.networks())
        if self.is_active_term is not None:
            terms = terms.where(self.is_active_term, 0.0)
        uniform_loss = float(self.uniform_term_weights @ terms.detach() ** 2)
        if uniform_loss < self.best_loss:
            self.best_loss, self.best_weights = uniform_loss, self.copy_weights()
        if not math.isfinite(uniform_loss):  # the finite terms may still lead into the domain of the model
            terms = terms.nan_to_num(0.0, 0.0, 0.0)
        if update_weighting and self.weighting:
            self.term_weights = self.uniform_term_weights * self.weighting(terms)
        loss = (scale * self.term_weights) @ terms.square()
        for weight in self.weights:
            weight.grad = None
        loss.backward()
        if self.is_active_term is not None:
            for weight in self.networks.state_networks.parameters():
                cast(torch.Tensor, weight.grad)[self.is_frozen] = 0.0
        return loss.item()

    def _should_continue(self) -> bool:
        """Report progress, and return whether time is left before the deadline."""
        self.progress(_PROGRESS_STAGE, min(self.step_count / (self.recipe.epochs + self.recipe.lbfgs_steps), 1.0))
        self.deadline_exceeded = self.deadline.expired
        return not self.deadline_exceeded
