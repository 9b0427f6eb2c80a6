import numpy as np
import pytest
import sympy as sp

from discover.curves.parameters import TIME_GRAMMAR
from discover.search.candidates import Effort
from discover.search.loop import StructureSearch
from discover.symbolic.parsing import extract_front_terms
from discover.symbolic.pysr import SearchPlan
from discover.targets.curve import convert_candidate
from discover.targets.regression import RegressionTarget, build_formula_proposer, build_weighted_regression
from dynamics.expressions import TIME, compile_array_function, parse_formula
from dynamics.runtime.deadline import Deadline

TIMES = np.linspace(0, 1, 60)


def evaluate_formula(formula, times):
    return compile_array_function([TIME], [formula])(times)[0]


@np.errstate(all="ignore")
def find_best_form(truth, proposals=()):
    values, plan = evaluate_formula(truth, TIMES), SearchPlan(builtin=not proposals, pysr=False)
    proposer = build_formula_proposer(TIMES[None], [TIME], TIME_GRAMMAR, plan, len(TIMES), max_term_count=4)
    proposer.external_terms = extract_front_terms(proposals, [TIME])
    regression = build_weighted_regression(TIMES[:, None], values, 1e10)
    target = RegressionTarget(proposer, regression, values, np.ones(len(TIMES)), 0, Deadline())
    search = StructureSearch(target, Deadline())
    search.run(Effort.COMPOSE)
    return convert_candidate(target, search.incumbent)


@pytest.mark.parametrize(
    ("text", "constant_count"),
    [
        ("1 + 0.8*t^2", 2),
        ("0.5 + 2*t*exp(-3*t)", 3),
        ("0.9*exp(-6*t) + 0.4*exp(-0.7*t)", 4),
        ("1 + 0.5*exp(-2*t)*sin(14*t + 1)", 5),
        ("0.2 + 0.7/(1 + exp(25*(t - 0.3)))", 4),
    ],
)
def test_top_ranked_form_matches_truth(text, constant_count):
    truth, extended_times = parse_formula(text, ""), np.linspace(0, 2, 9)
    best = find_best_form(truth)
    assert len(best.values) == constant_count
    assert evaluate_formula(best.formula, extended_times) == pytest.approx(
        evaluate_formula(truth, extended_times), rel=1e-4
    )


@pytest.mark.parametrize(
    "text",
    ["2.01 - 0.79*cos(-9.02*t + 4.2) + 0.003*t^2.1 + 0.001*1.1^t", "0.7*(sin(9.01*t) + 0.55*cos(8.99*t) + 2.9)"],
)
def test_redundant_proposal_is_simplified(text):
    best = find_best_form(2 + 0.8 * sp.sin(9 * TIME + 0.5), [parse_formula(text, "")])
    assert sorted(best.values.values()) == pytest.approx([0.5, 0.8, 2, 9])
