import numpy as np
import pytest

from discover.proposal.edits import apply_ties, drop_insignificant_terms, list_reshaped_pairs, list_ties
from discover.proposal.subsets import Regressors, SubsetSearch
from discover.search.candidates import Candidate, compute_effective_sample_size, select_best
from discover.search.support import Assessment, OmittedTermBound, classify_support
from discover.symbolic.standard_shapes import get_hill_arguments, get_hill_shape
from discover.symbolic.system import TermSystem
from discover.symbolic.terms import Factor, Term

X, XY = Term((1, 0)), Term((1, 1))


def build_candidate(cost, length, tempering):
    return Candidate(None, None, cost, length, np.zeros(1, bool), tempering)


def test_long_formula_must_win_under_the_tempering_of_a_shorter_one():
    short, long = build_candidate(100, 10, 0.1), build_candidate(0, 30, 1.0)
    assert select_best([short, long]) is short
    much_better = build_candidate(-200, 30, 1.0)
    assert select_best([short, long, much_better]) is much_better


def test_effective_sample_size_matches_variance_of_an_ar1_mean():
    rho, count = 0.6, 2000
    covariance = rho ** np.abs(np.subtract.outer(np.arange(count), np.arange(count)))
    assert compute_effective_sample_size(count, rho) == pytest.approx(1 / covariance.mean(), rel=0.01)


@pytest.mark.parametrize(
    ("assessment", "expected"),
    [
        (Assessment(alternative_gaps=[3.0, 4.0]), "supported"),
        (Assessment(alternative_gaps=[2.5, 2.5]), "ambiguous"),
        (Assessment(omitted_term=OmittedTermBound(0.1, 0.1)), "ambiguous"),
        (Assessment(has_lack_of_fit=True, unexplained_fraction=0.1), "approximate"),
        (Assessment(has_lack_of_fit=True, unexplained_fraction=0.5), "unexplained"),
        (Assessment("A random walk does as well."), "unexplained"),
    ],
)
def test_classify_support(assessment, expected):
    assert classify_support(assessment).mark == expected


def test_tie_predicts_the_wald_statistic_and_keeps_the_equations():
    system = TermSystem.from_equations([{XY: -2.02}, {XY: 1.0}], {})
    (tie,) = list_ties(system, np.diag([0.02, 0.01]) ** 2, ())
    assert tie.flux.stoichiometry == ((0, -2), (1, 1))
    assert tie.cost_change == pytest.approx(0.02**2 / (2 * (0.02**2 + 4 * 0.01**2)))
    assert apply_ties(system, [tie]).system.equations == ({XY: -2.0}, {XY: 1.0})


def test_replacing_an_equation_unties_only_that_equation():
    untied = TermSystem.from_equations([{XY: -1.0}, {XY: 1.0, X: 0.5}], {})
    system = apply_ties(untied, list_ties(untied, 1e-4 * np.eye(3), ())).system
    assert system.replace_equation(0, {X: 3.0}, {}).equations == ({X: 3.0}, {X: 0.5, XY: 1.0})
    assert system.replace_equation(0, {XY: -1.01, X: 3.0}, {}, keeps_ties=True).parameter_count == 3


@pytest.mark.parametrize("seed", range(3))
def test_backward_elimination_predicts_the_least_squares_cost(seed):
    rng = np.random.default_rng(seed)
    columns = rng.normal(size=(50, 5)) + rng.normal(size=(50, 1))
    target = columns[:, :2] @ [2.0, -1.0] + rng.normal(size=50)
    coefficients, (full_squares,) = np.linalg.lstsq(columns, target)[:2]
    system = TermSystem.from_equations([{Term((power,)): value for power, value in enumerate(coefficients)}], {})
    edit = drop_insignificant_terms(system, np.linalg.inv(columns.T @ columns), 4.0)
    kept = [term.powers[0] for term in edit.system.terms]
    assert kept[:2] == [0, 1] and len(kept) < 5
    assert edit.cost_change == pytest.approx((np.linalg.lstsq(columns[:, kept], target)[1][0] - full_squares) / 2)


def test_subset_search_keeps_constrained_coefficients_positive():
    rng = np.random.default_rng(0)
    values = np.linalg.qr(rng.normal(size=(40, 6)))[0]
    target = values[:, :3] @ [3, -2, 1] + 0.01 * rng.normal(size=40)
    regressors = Regressors.from_columns(values, np.full(6, 4.0), np.ones(6, bool))
    search = SubsetSearch(regressors, target, lambda squares: 200 * np.log(squares))
    search.run([(0, 1, 2)], 4)
    assert sorted(search.list_best_subsets(1)[0]) == [0, 2]


def test_cancelling_saturations_are_replaced_by_hill_term_with_same_tail():
    first, second = (Factor(get_hill_shape(3, False), (0,), tag) for tag in (0, 1))
    equation = {Term((0,), (first,)): 5.0, Term((0,), (second,)): -4.0}
    system = TermSystem.from_equations([equation], {first: np.array([0.5]), second: np.array([0.4])})
    forms = {
        (term.powers, get_hill_arguments(term.factors[0].shape))
        for proposal in list_reshaped_pairs(system)
        for term in proposal.terms
    }
    assert forms == {((0,), (2, False)), ((0,), (4, False)), ((0,), (None, False)), ((1,), (4, False))}
