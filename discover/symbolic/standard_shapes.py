"""The shapes that every screen tries on a grid of constants. Longer composites are grown from them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cache, partial
from typing import Any

import numpy as np
import sympy as sp

from discover.symbolic.composite_shapes import (
    EXPONENTIAL_RATES,
    POWER,
    CompositeShape,
    Summand,
    U,
    get_composite_shape,
)
from discover.symbolic.shapes import (
    AnalyticShape,
    ConstantGrid,
    Shape,
    TemplateShape,
    is_angle,
    is_invertible,
    is_non_negative,
)
from discover.symbolic.terms import evaluate_monomial

K, H, A, B = sp.symbols("K h a b")
MAX_HILL_EXPONENT = 12


def _list_half_saturations(u: np.ndarray, ratio: float) -> np.ndarray:
    """Return constants that are `ratio` apart, from below the data to above them."""
    high = np.abs(u).max()
    low = max(np.quantile(np.abs(u), 0.02), 0.01 * high) / ratio**2
    return np.geomspace(low, high * ratio, 2 + int(math.log(high * ratio / low, ratio)))


def _list_centres(u: np.ndarray) -> np.ndarray:
    return np.asarray(np.quantile(u, [0.1, 0.35, 0.65, 0.9]))


def _build_grid(*axes: Any) -> ConstantGrid:
    return list(itertools.product(*axes))


def _linearize_hill(exponent: int, is_rising: bool, u: np.ndarray, k: np.ndarray) -> Iterator[np.ndarray]:
    u_power, k_power = evaluate_monomial((exponent,), [u]), k**exponent
    denominator = k_power + u_power
    value = (u_power if is_rising else 1.0) / denominator
    yield value
    yield -exponent * k_power * value / denominator


def _linearize_free_hill(is_rising: bool, u: np.ndarray, k: np.ndarray, exponent: np.ndarray) -> Iterator[np.ndarray]:
    u_power, k_power = u**exponent, k**exponent
    denominator = k_power + u_power
    value = (u_power if is_rising else 1.0) / denominator
    yield value
    scale = -exponent * value / denominator
    yield scale * k_power
    yield scale * (k_power * np.log(k) + (-k_power if is_rising else u_power) * np.log(u))


def _linearize_sigmoid(u: np.ndarray, rate: np.ndarray, centre: np.ndarray) -> Iterator[np.ndarray]:
    offset = u - centre
    exponential = np.exp(rate * offset)
    value = 1 / (1 + exponential)
    yield value
    derivative = exponential * value * value
    yield -offset * derivative
    yield rate * derivative


def _linearize_gaussian(u: np.ndarray, rate: np.ndarray, centre: np.ndarray) -> Iterator[np.ndarray]:
    offset = u - centre
    exponent = -rate * offset**2
    value = np.exp(exponent)
    yield value
    yield exponent * value
    yield 2 * rate * offset * value


def _linearize_relaxation(u: np.ndarray, rate: np.ndarray) -> Iterator[np.ndarray]:
    exponential = np.exp(-rate * u)
    yield 1 - exponential
    yield rate * u * exponential


@cache
def get_hill_shape(exponent: int | None, is_rising: bool) -> Shape:
    """Return a saturation. An `exponent` of 1 gives Michaelis-Menten's, and None leaves it to be fitted."""
    h = H if exponent is None else sp.Integer(exponent)
    create_shape = partial(
        AnalyticShape,
        (get_hill_shape, (exponent, is_rising)),
        template=(U**h if is_rising else 1) / (K**h + U**h),
        arguments=(U,),
    )

    def build_grid(u: np.ndarray) -> ConstantGrid:
        if exponent is None:
            return _build_grid(_list_half_saturations(u, 2.0)[1:-1], (1.5, 6.0)) if is_non_negative(u) else []
        if exponent % 2 and not is_non_negative(u):
            return []
        return _build_grid(_list_half_saturations(u, 1 + 1.0 / math.sqrt(exponent)))

    if exponent is None:
        return create_shape(
            "hill",
            length=3.0,
            build_grid=build_grid,
            constant_symbols=(K, H),
            positive_symbols=(K, H),
            power_range=(0, 1),
            is_clipped=True,
            linearization=partial(_linearize_free_hill, is_rising),
        )
    return create_shape(
        "rational" if exponent == 1 else "hill",
        length={1: 1.0 if is_rising else 2.0, 2: 2.2}.get(exponent, 2.2 + 0.25 * exponent),
        build_grid=build_grid,
        constant_symbols=(K,),
        positive_symbols=(K,),
        power_range=(0, 1 if is_rising else exponent - 1),
        linearization=partial(_linearize_hill, exponent, is_rising),
    )


def get_hill_arguments(shape: Shape) -> tuple[int | None, bool] | None:
    """Return the arguments of `get_hill_shape` that give `shape`, or None if it is no saturation."""
    constructor, arguments = shape.constructor_call
    return (arguments[0], arguments[1]) if constructor is get_hill_shape else None


@cache
def _get_trigonometric_shape(sine_power: int, cosine_power: int) -> Shape:
    denominator = np.sin if sine_power < 0 else np.cos

    def build_grid(u: np.ndarray) -> ConstantGrid:
        # Over more than a cycle, a pole that no point hits has been stepped over.
        is_finite = min(sine_power, cosine_power) >= 0 or (np.ptp(u) < 2 * np.pi and is_invertible(denominator(u)))
        return [()] if is_angle(u) and is_finite else []

    product = sp.sin(U) ** sine_power * sp.cos(U) ** cosine_power
    template = {(1, -1): sp.tan(U), (-1, 1): sp.cot(U)}.get((sine_power, cosine_power), product)
    length = 3.5 if sine_power == cosine_power else 4.3 if cosine_power > sine_power else 4.2
    constructor_call = _get_trigonometric_shape, (sine_power, cosine_power)
    return TemplateShape(constructor_call, "trigonometric", template, length, build_grid, (U,))


@cache
def get_exponential_shape(name: str) -> Shape:
    """Return a "sigmoid", "gaussian" or "relaxation", in the constants that people read off it: a rate and a centre."""
    create_shape: Callable[..., Shape] = partial(
        AnalyticShape, (get_exponential_shape, (name,)), "exponential", arguments=(U,)
    )
    if name == "sigmoid":
        return create_shape(
            1 / (1 + sp.exp(A * (U - B))),
            2.5,
            lambda u: _build_grid(np.array([-12, -4, -1.4, 1.4, 4, 12]) / u.std(), _list_centres(u)),
            constant_symbols=(A, B),
            power_range=(0, 1),
            linearization=_linearize_sigmoid,
        )
    if name == "gaussian":
        return create_shape(
            sp.exp(-A * (U - B) ** 2),
            5.0,
            lambda u: _build_grid(np.array([0.7, 5.0]) / u.var(), _list_centres(u)),
            constant_symbols=(A, B),
            positive_symbols=(A,),
            power_range=(0, 0),
            linearization=_linearize_gaussian,
        )
    return create_shape(
        1 - sp.exp(-A * U),
        3.5,
        lambda u: _build_grid(EXPONENTIAL_RATES[1::2] / np.ptp(u)) if is_non_negative(u) else [],
        constant_symbols=(A,),
        positive_symbols=(A,),
        linearization=_linearize_relaxation,
    )


@cache
def get_reciprocal_total_shape(state_count: int) -> CompositeShape:
    """Return one over the sum of all states, as in an epidemic whose population changes."""
    summands = tuple(Summand(tuple(row)) for row in np.eye(state_count, dtype=int)[::-1].tolist())
    return get_composite_shape(POWER, summands, Fraction(-1))


_ARGUMENT, _SCALED, _OFFSET = Summand((1,)), Summand((1,), is_fitted=True), Summand((0,), is_fitted=True)
_FIRST, _SECOND = Summand((1, 0)), Summand((0, 1))
SIGMOID = get_exponential_shape("sigmoid")
SINUSOID = get_composite_shape("sin", (_OFFSET, _SCALED))
SINE, COSINE, EXPONENTIAL = (get_composite_shape(outer, (_SCALED,)) for outer in ("sin", "cos", "exp"))
ARRHENIUS = get_composite_shape("exp", (Summand((-1,), is_fitted=True),))
SATURATIONS = tuple(get_hill_shape(exponent, is_rising) for exponent in (1, 2) for is_rising in (True, False))
COMMON_SHAPES = (*SATURATIONS, EXPONENTIAL, *(get_composite_shape(outer, (_ARGUMENT,)) for outer in ("sin", "cos")))
"""The shapes that are tried as a term's second factor."""
SHAPES: tuple[Shape, ...] = (
    *COMMON_SHAPES,
    *(get_hill_shape(exponent, is_rising) for exponent in (3, 4, None) for is_rising in (True, False)),
    *map(get_exponential_shape, ("sigmoid", "gaussian", "relaxation")),
    *(_get_trigonometric_shape(*powers) for powers in ((1, 1), (2, 0), (0, 2), (1, -1), (-1, 1))),
    SINUSOID,
    SINE,
    COSINE,
    get_composite_shape("tanh", (_SCALED,)),
    ARRHENIUS,
    *(get_composite_shape(outer, (_ARGUMENT,)) for outer in (POWER, "log", "abs", "sign")),
    get_composite_shape(POWER, (_ARGUMENT,), Fraction(1, 2)),
    get_composite_shape(POWER, (_SECOND._replace(is_fitted=True), _FIRST), Fraction(-1)),
    *(get_composite_shape(outer, (_SECOND._replace(sign=-1), _FIRST)) for outer in ("sin", "cos", "signed root")),
    *(get_composite_shape(outer, (_SECOND, _FIRST)) for outer in ("sin", "cos")),
)
