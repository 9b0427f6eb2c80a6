"""Batched evaluation and fitting agree with the same work done for one term set at a time."""

import numpy as np
import pytest
import sympy as sp

from discover.proposal import batch
from discover.proposal.batch import TermBatch, evaluate_grid
from discover.proposal.projection import FitRequest, project_requests
from discover.proposal.refinement import RefinementGroup, compute_bases, refine_groups
from discover.symbolic.parsing import split_into_terms
from discover.symbolic.shapes import AnalyticShape, TemplateShape
from discover.symbolic.standard_shapes import EXPONENTIAL, SHAPES, get_hill_shape
from discover.symbolic.terms import CandidateTerm, Factor, Term, TermEvaluator
from discover.targets.regression import build_weighted_regression

x, y = SYMBOLS = sp.symbols("x y")
POINTS = np.random.default_rng(0).uniform(0.3, 1.4, (2, 60))
SATURATION, DECAY = Factor(get_hill_shape(1, True), (0,)), Factor(EXPONENTIAL, (1,))
OFFSET = Term((0, 0))
CUSTOM_SHAPES = [
    term.factors[0].shape for term, _ in split_into_terms([sp.atan(2.0 * x), sp.tanh(0.5 * sp.sin(x))], SYMBOLS)
]


def build_regression():
    noise = 0.001 * np.random.default_rng(1).normal(size=60)
    return build_weighted_regression(POINTS.T, 0.3 + 2 * POINTS[0] / (0.5 + POINTS[0]) + noise)


def build_candidate(factor, constant):
    return CandidateTerm.from_factor((0, 0), factor, [constant])


@pytest.mark.parametrize("shape", [*SHAPES, *CUSTOM_SHAPES], ids=lambda shape: shape.name)
def test_evaluate_grid_matches_scalar_constants(shape):
    grid = np.outer([0.2, 1.0, 2.5], np.linspace(0.7, 1.3, shape.constant_count))
    columns = POINTS[: shape.arity]
    expected = [
        [shape.evaluate(columns, constants), *shape.differentiate_by_constants(columns, constants)]
        for constants in grid
    ]
    assert evaluate_grid(Factor(shape, (0, 1)[: shape.arity]), POINTS, grid) == pytest.approx(np.array(expected))


@pytest.mark.parametrize(
    "shape",
    [shape for shape in (*SHAPES, get_hill_shape(7, False)) if isinstance(shape, AnalyticShape)],
    ids=lambda shape: shape.name,
)
def test_linearization_matches_sympy_template(shape):
    columns, constants = POINTS[:1], np.linspace(0.7, 1.3, shape.constant_count)
    expected = [
        TemplateShape.evaluate(shape, columns, constants),
        *TemplateShape.differentiate_by_constants(shape, columns, constants),
    ]
    assert np.array(shape.linearize(columns, constants)) == pytest.approx(np.array(expected), rel=1e-10)


def test_term_batch_matches_evaluator_for_shared_and_repeated_factors():
    constants = {SATURATION: np.array([0.6]), DECAY: np.array([-1.2])}
    equation = {
        OFFSET: 0.5,
        Term((0, 1), (SATURATION,)): 2.0,
        Term((1, 0), (DECAY, SATURATION)): -3.0,
        Term((0, 0), (DECAY, DECAY)): 0.7,
    }
    term_batch, indices = TermBatch(POINTS, [(list(equation), constants)]), np.arange(1)
    factor_rows = term_batch.evaluate_factors(indices, term_batch.initial_constants)
    tangents = term_batch.compute_tangents(indices, factor_rows, np.array([list(equation.values())]))
    evaluator = TermEvaluator(POINTS, constants)
    assert term_batch.compute_values(indices, factor_rows) == pytest.approx(evaluator.evaluate(equation))
    assert tangents == pytest.approx(evaluator.differentiate_by_constants(equation))


@pytest.mark.parametrize("block_size", [500, batch.BLOCK_SIZE])
def test_project_requests_isolates_undefined_and_empty_requests(block_size, monkeypatch):
    monkeypatch.setattr(batch, "BLOCK_SIZE", block_size)
    regression, (term, initial_constants) = build_regression(), build_candidate(SATURATION, 2.0)
    overflowing_term, overflowing_initial_constants = build_candidate(DECAY, 1e4)
    requests = [
        FitRequest([OFFSET, term], initial_constants, 25),
        FitRequest([overflowing_term], overflowing_initial_constants),
        FitRequest([], {}),
        FitRequest([OFFSET, term], initial_constants, 1),
        FitRequest([OFFSET, Term((1, 0)), Term((2, 0))], {}),
    ]
    with np.errstate(all="ignore"):
        proposals = project_requests(regression, requests)
    converged, undefined, empty, single_step, _ = proposals
    assert converged.constants[SATURATION] == pytest.approx([0.5], rel=0.05)
    assert undefined is None
    assert empty.equation == {}
    assert single_step.constants[SATURATION] == pytest.approx([2.0])
    for request, proposal in zip(requests, proposals, strict=True):
        if proposal is not None:
            assert proposal.cost == pytest.approx(project_requests(regression, [request])[0].cost)


@pytest.mark.parametrize("block_size", [400, batch.BLOCK_SIZE])
def test_refine_groups_matches_separate_calls(block_size, monkeypatch):
    monkeypatch.setattr(batch, "BLOCK_SIZE", block_size)
    regression, candidates = build_regression(), [build_candidate(DECAY, -1.0), build_candidate(SATURATION, 1.0)]
    empty_basis, offset_basis = compute_bases(regression, [[], [CandidateTerm(OFFSET, {})]])
    groups = [
        RefinementGroup(candidates, empty_basis),
        RefinementGroup([], empty_basis),
        RefinementGroup(candidates, offset_basis),
    ]
    results = refine_groups(regression, groups, lambda _: 0.0, (2,) * 6)
    assert results[2][0].constants[SATURATION] == pytest.approx([0.5], rel=0.05)
    for group, tuned_candidates in zip(groups, results, strict=True):
        (expected_candidates,) = refine_groups(regression, [group], lambda _: 0.0, (2,) * 6)
        for (term, initial_constants), (expected_term, expected_initial_constants) in zip(
            tuned_candidates, expected_candidates, strict=True
        ):
            assert term == expected_term
            assert initial_constants[term.factors[0]] == pytest.approx(expected_initial_constants[term.factors[0]])
