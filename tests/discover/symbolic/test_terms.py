import itertools
import pickle
from fractions import Fraction

import numpy as np
import pytest
import sympy as sp

from discover.proposal.projection import project
from discover.proposal.subsets import Regressors, SubsetSearch
from discover.proposal.variants import list_variants
from discover.search.assessment import build_probe_points, contains_equation
from discover.symbolic.composites import Composite
from discover.symbolic.parsing import split_into_terms
from discover.symbolic.shapes import apply_step
from discover.symbolic.standard_shapes import SHAPES, get_hill_shape, get_reciprocal_total_shape
from discover.symbolic.system import TermSystem
from discover.symbolic.terms import TermEvaluator, build_term_formula
from discover.targets.regression import build_weighted_regression

x, y = SYMBOLS = sp.symbols("x y")
POINTS = np.random.default_rng(0).uniform(0.3, 1.4, (2, 60))


def fit_terms(formula):
    values = sp.lambdify(SYMBOLS, formula)(*POINTS)
    terms = split_into_terms([formula], SYMBOLS)
    constants = {factor: vector for _, inner_constants in terms for factor, vector in inner_constants.items()}
    proposal = project(build_weighted_regression(POINTS.T, values), [term for term, _ in terms], constants)
    return TermSystem.from_equations([proposal.equation], proposal.constants), values


def build_random_composite(seed):
    rng = np.random.default_rng(seed)
    monomials = [(0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (0, -1)]
    selected = [monomials[index] for index in rng.permutation(6)[: 2 + seed % 3]]
    inner = dict(zip(selected, [3.0 * rng.uniform(1, 2), *rng.uniform(-0.03, 0.4, len(selected) - 1)], strict=True))
    outer = ["power", "power", "exp", "log", "sin", "logistic", "tanh"][seed % 7]
    exponent = [Fraction(-1), Fraction(1, 2), Fraction(-2), 1.3, -0.6][seed % 5] if outer == "power" else Fraction(1)
    return Composite(outer, inner, exponent)


def evaluate_term(candidate):
    term, inner_constants = candidate
    return TermEvaluator(POINTS, inner_constants).evaluate([term])[0]


@pytest.mark.parametrize("seed", range(35))
def test_composite_values_agree_across_representations(seed):
    composite = build_random_composite(seed)
    u = composite.evaluate_inner(POINTS)
    functions = {
        "exp": np.exp,
        "log": np.log,
        "sin": np.sin,
        "tanh": np.tanh,
        "logistic": lambda u: 1 / (1 + np.exp(u)),
    }
    truth = POINTS[0] * functions.get(composite.outer, lambda u: u ** float(composite.exponent))(u)
    term, inner_constants = candidate = composite.to_candidate((1, 0))
    formula = build_term_formula(
        term, SYMBOLS, {factor: list(map(sp.Float, values)) for factor, values in inner_constants.items()}
    )
    reconstructed = Composite.from_factor(term.factors[0], inner_constants[term.factors[0]], 2).to_candidate(
        term.powers
    )
    assert reconstructed[0] == term
    assert sp.lambdify(SYMBOLS, formula)(*POINTS) == pytest.approx(evaluate_term(candidate))
    for representation in (candidate, reconstructed):
        assert (
            np.ptp(evaluate_term(representation) / truth) < 1e-9 * np.abs(evaluate_term(representation) / truth).max()
        )


def test_variants_include_generalizations_and_specializations():
    (candidate,) = split_into_terms([x * (1.0 + 0.5 * x) ** -1.9], SYMBOLS)
    summands = [(0, 0), (1, 0), (0, 1)]
    neighbours = {term.form for term, _ in list_variants(candidate.term, candidate.constants, POINTS, summands, -1)}
    expected = [
        x / (2.0 + x) ** 2,
        x * (1.0 + 0.5 * x + 0.1 * y) ** -1.9,
        x**1.1 * (2.0 + x) ** -1.9,
        x * sp.exp(-0.9 * x),
    ]
    assert {term.form for term, _ in split_into_terms(expected, SYMBOLS)} <= neighbours


COMPOSITE_SHAPES = [build_random_composite(seed).to_candidate((0, 0))[0].factors[0].shape for seed in range(14)]


@pytest.mark.parametrize("shape", [*SHAPES, *COMPOSITE_SHAPES], ids=lambda shape: shape.name)
def test_shape_derivatives_match_finite_differences(shape):
    columns, constants = POINTS[: shape.arity], np.linspace(0.07, 0.13, shape.constant_count)
    for derivative, step in zip(
        shape.differentiate_by_arguments(columns, constants), 1e-7 * np.eye(len(columns)), strict=True
    ):
        forward, backward = (shape.evaluate(columns + sign * step[:, None], constants) for sign in (1, -1))
        assert derivative == pytest.approx((forward - backward) / 2e-7, rel=1e-4, abs=1e-6)
    for derivative, step in zip(
        shape.differentiate_by_constants(columns, constants), 1e-7 * np.eye(len(constants)), strict=True
    ):
        forward, backward = (
            shape.evaluate(columns, apply_step(constants, sign * step, shape.is_log_scaled)) for sign in (1, -1)
        )
        assert derivative == pytest.approx((forward - backward) / 2e-7, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(
    "formula",
    [
        (x - 0.3) * (y + 2.0 * x) ** 2,
        3.0 * x**2 * y / (0.5 * x**2 + 2.0) - y / x,
        sp.exp(0.3 - 1.2 * x * y) + sp.sin(y) / (x + 2.0 * y + 0.4),
        sp.log(0.5 + x) * sp.sqrt(y),
    ],
    ids=str,
)
def test_formula_decomposes_into_equivalent_terms(formula):
    system, values = fit_terms(formula)
    assert sp.lambdify(SYMBOLS, system.build_formula(0, SYMBOLS))(*POINTS) == pytest.approx(values)


def test_contains_detects_algebraically_equivalent_formula():
    saturating, rearranged, exponential = (
        fit_terms(formula)[0] for formula in (x / (0.5 + x), 1 - 0.5 / (0.5 + x), 1 - sp.exp(-1.1 * x))
    )
    assert contains_equation(rearranged, saturating, 0, build_probe_points(POINTS))
    assert not contains_equation(exponential, saturating, 0, build_probe_points(POINTS))


@pytest.mark.parametrize("seed", range(5))
def test_beam_search_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(40, 12)) + 2 * rng.normal(size=(40, 1))
    values /= np.linalg.norm(values, axis=0)
    target = values[:, :3] @ [3, -2, -1] + 0.02 * rng.normal(size=40)

    def score_subset(subset):
        return 20 * np.log(np.linalg.lstsq(values[:, subset], target)[1][0]) + 4 * len(subset)

    regressors = Regressors.from_columns(values, np.full(12, 4.0))
    beam_subsets = SubsetSearch(regressors, target, lambda squares: 20 * np.log(squares)).run([], 4)
    all_subsets = [subset for size in range(1, 5) for subset in itertools.combinations(range(12), size)]
    assert set(min(filter(None, beam_subsets), key=score_subset)) == set(min(all_subsets, key=score_subset))


def test_pickle_round_trip_preserves_shape_identity():
    parsed_shape = split_into_terms([sp.atan(2.0 * sp.Symbol("x"))], [sp.Symbol("x")])[0][0].factors[0].shape
    for shape in (*SHAPES, *COMPOSITE_SHAPES, get_hill_shape(7, True), get_reciprocal_total_shape(3), parsed_shape):
        assert pickle.loads(pickle.dumps(shape)) is shape
