"""The distinct optima that the starts reached, and any second solution that fits as well as the answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from dynamics.results.record import Minimum
from pinn.estimation.interfaces import LocalOptimum, MultistartLimits
from pinn.result import Fit

_EQUIVALENCE_MARGIN = 2.0  # in the log-likelihood: within the 95% limit for one constant
_MAX_NAMED_COUNT = 6
_MAX_MINIMUM_COUNT = 30
_MIN_REASSURING_COUNT = 3  # of independent starts at the best optimum


def with_minima(fit: Fit, optima: Sequence[LocalOptimum], limits: MultistartLimits) -> Fit:
    """`fit` was concluded from the first of `optima`."""
    assert fit.score is not None
    answer = {name: estimate.value for name, estimate in fit.constants.items() if name not in fit.curves}

    def find_changed_constants(values: Mapping[str, float]) -> list[str]:
        """Return those that differ by more than the width of their interval, and by more than a start's imprecision."""
        widths = {name: fit.constants[name].interval[1] - fit.constants[name].interval[0] for name in values}
        return [
            name for name, value in values.items() if abs(value - answer[name]) > max(widths[name], 0.02 * abs(value))
        ]

    # Minima are matched and ranked by their costs. Their differences in log-prior are taken out at the end.
    minima, prior_cost_changes = [Minimum(fit.score.log_likelihood, 1, answer)], [0.0]
    for optimum in optima[1:]:
        log_likelihood = fit.score.log_likelihood - (optimum.cost - optima[0].cost)
        values = {name: optimum.values.get(name, value) for name, value in answer.items()}
        matches = [
            index
            for index, minimum in enumerate(minima)
            if abs(minimum.log_likelihood - log_likelihood) < limits.tolerance
        ]
        if matches and matches[0] == 0 and find_changed_constants(values):
            del matches[0]
        if matches:
            minima[matches[0]] = replace(minima[matches[0]], starts=minima[matches[0]].starts + 1)
        elif optimum.converged:
            minima.append(Minimum(log_likelihood, 1, values))
            prior_cost_changes.append(_compute_prior_cost(optimum) - _compute_prior_cost(optima[0]))
    order = [0, *sorted(range(1, len(minima)), key=lambda index: -minima[index].log_likelihood)]

    notes = []
    independent = [optimum for optimum in optima if optimum.is_independent]
    agreeing_count = sum(optimum.cost < optima[0].cost + limits.tolerance for optimum in independent)
    if limits.min_agreeing_count < len(independent) and agreeing_count < min(
        _MIN_REASSURING_COUNT, limits.min_agreeing_count - 1
    ):
        notes.append(
            f"{agreeing_count} of {len(independent)} fresh starts reached this minimum. "
            "More --starts may find a better one."
        )
    for second in (minima[index] for index in order[1:]):
        if second.log_likelihood > minima[0].log_likelihood - _EQUIVALENCE_MARGIN and (
            names := find_changed_constants(second.constants)
        ):
            listing = ", ".join(
                f"{fit.model.get_user_name(name)} = {second.constants[name]:.3g}" for name in names[:_MAX_NAMED_COUNT]
            )
            notes.append(
                f"A second solution fits as well: {listing}. The intervals describe only the first. "
                "If you know which is right, say so with min and max."
            )
            break
    reported = tuple(
        replace(minima[index], log_likelihood=minima[index].log_likelihood + prior_cost_changes[index])
        for index in order[:_MAX_MINIMUM_COUNT]
    )
    return replace(fit, minima=reported, notes=(*fit.notes, *(notes if fit.is_usable else ())))


def _compute_prior_cost(optimum: LocalOptimum) -> float:
    return optimum.solution.problem.parameters.compute_prior_cost(optimum.solution.parameters)
