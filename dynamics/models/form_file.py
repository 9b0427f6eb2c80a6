"""The sections of a model file that go beyond ordinary equations, and what they cannot be combined with."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import sympy as sp

from dynamics.errors import InputError, add_error_prefix
from dynamics.expressions import TIME, substitute_values
from dynamics.models.definition import Model
from dynamics.models.entries import SPACE, validate_options
from dynamics.models.forms import DELAY, DX, Edge, EquationClass, Space, count_spatial_derivatives

_MIN_ORDER = 0.01
_MAX_DERIVATIVE_ORDER = 4
_BOUNDARY_HELP = (
    'write { left = { value = 1 }, right = { slope = 0 } }, with a number or a formula at each end, or "periodic".'
)


def build_operators(document: Mapping[str, Any]) -> dict[str, Callable[..., sp.Expr]]:
    """Return the functions that a right-hand side may call, beyond the elementary ones."""

    def build_delay(*arguments: sp.Expr) -> sp.Expr:
        if len(arguments) != 2 or sp.Tuple(*arguments).has(DELAY):
            raise InputError("write delay(x, tau), with a state and its lag, and no delay within another.")
        return DELAY(*arguments)

    def build_derivative(*arguments: sp.Expr) -> sp.Expr:
        if not document.get("space"):
            raise InputError('dx(...) needs [space], as in x = { column = "Position" }. For a product, write dx*(...).')
        if len(arguments) != 1 or count_spatial_derivatives(arguments[0]) >= _MAX_DERIVATIVE_ORDER:
            raise InputError(
                f"dx(...) takes one formula, and goes at most {_MAX_DERIVATIVE_ORDER} deep, as in dx(dx(c))."
            )
        return DX(*arguments)

    return {"delay": build_delay, "dx": build_derivative}


def parse_boundary_conditions(entry: Any, read: Callable[[Any], sp.Expr]) -> tuple[Edge, ...] | None:
    """Return the left and right boundary conditions, or None if periodic. `read` parses an entry's formula."""
    if entry == "periodic":
        return None
    sides = [entry.get("left"), entry.get("right")] if isinstance(entry, dict) and len(entry) == 2 else [None]
    if not all(isinstance(side, dict) and set(side) in ({"value"}, {"slope"}) for side in sides):
        raise InputError(_BOUNDARY_HELP)
    return tuple(Edge(kind, read(entry[end][kind])) for end in ("left", "right") for kind in entry[end])


def parse_space(section: Mapping[str, Any], safe: Mapping[str, str], edges: Mapping[str, Any]) -> Space | None:
    """Return the [space] section, if any. `safe` gives the identifier of each of the user's names."""
    if not section:
        if edges:
            raise InputError('[boundary] needs [space], as in x = { column = "Position" }.')
        return None
    with add_error_prefix("[space]"):
        if len(section) > 1:
            raise InputError("only one dimension is supported. Keep one coordinate.")
        ((name, entry),) = section.items()
        options = validate_options(entry if isinstance(entry, dict) else {"column": entry}, SPACE)
        if options.get("min", -math.inf) >= options.get("max", math.inf):
            raise InputError("min must be less than max.")
    given = {state: pair for state, pair in edges.items() if pair}
    if given and len(given) < len(edges):
        raise InputError('if one state is "periodic" under [boundary], all must be.')
    column, is_periodic = str(options.get("column", name)), bool(edges) and not given
    return Space(safe[name], column, options.get("min"), options.get("max"), is_periodic, given)


def apply_equation_class(model: Model, form: EquationClass) -> Model:
    """Return `model` with the equation class `form`, validated; or unchanged, if its equations are ordinary."""
    _check_operator_locations(model, form)
    if form == EquationClass() and not sp.Tuple(*model.equations.values()).has(DELAY):
        return model
    _check_supported(model, form)
    if form.space:
        _check_space(model, form.space)
    return _apply_natural_bounds(_expand_delays(replace(model, form=form), form), form)


def _check_operator_locations(model: Model, form: EquationClass) -> None:
    """Refuse a delay or a derivative outside the equations, where a named term can carry one."""
    others = [*model.initial.values(), *(observation.model_side for observation in model.observe.values())]
    others += [noise.stated for noise in model.noise.values() if noise.stated is not None]
    others += [parameter.form for parameter in model.parameters.values() if parameter.form is not None]
    others += [*(dose.amount for dose in model.doses), *form.formulas]
    if sp.Tuple(*others).has(DELAY, DX):
        raise InputError("delay(...) and dx(...) belong in [equations] only. Remove the term that has one elsewhere.")


def _list_unsupported_features(model: Model, form: EquationClass) -> Iterator[tuple[str, str]]:
    """Yield each feature of `model` that cannot be combined with `form.name`, and the reason."""
    if sp.Tuple(*model.equations.values()).has(DELAY):
        if form.space:
            yield "delay(...)", "the solver in space stores no history of the field"
        if form.forcing:
            yield "delay(...)", "the Kalman filter has no covariance for past states"
    if form.orders and form.space:
        yield "[order]", "the solver in space keeps no memory of earlier steps"
    if form.orders and form.forcing:
        yield "[order]", "the Kalman filter has no covariance for the memory of a fractional derivative"
    if form.forcing and form.space:
        yield "[process_noise]", "the Kalman filter would need the covariance of every pair of cells"

    if model.doses:
        if form.space:
            yield "[[doses]]", "a dose has no position"
        if form.forcing:
            yield "[[doses]]", "the Kalman filter does not carry its covariance through a jump"
        if form.orders:
            yield "[[doses]]", "a jump has no agreed meaning in the memory of a fractional derivative"
    if model.counters:
        if form.space:
            yield "increase(...)", "the solver in space cannot reset a counter at each measured position"
        if form.forcing:
            yield "increase(...)", "a counter would miss the random part of each increase"
        if form.orders:
            yield "increase(...)", "a counter needs the ordinary derivative, which a fractional equation does not give"
    if model.steady:
        yield "[steady]", "the fixed-step solver covers only the span of the data, and cannot find a steady state"
    if model.open_terms:
        yield "unknown(...)", "an open term is estimated only in ordinary equations"
    if any(parameter.random for parameter in model.parameters.values()):
        yield "a random constant", "a population fit needs the sensitivities that only ordinary equations have"
    if form.forcing:
        for noise in model.noise.values():
            if not noise.distribution.is_gaussian:
                yield f"{noise.kind} noise", "the Kalman filter needs normal or lognormal measurement noise"


def _check_supported(model: Model, form: EquationClass) -> None:
    if unsupported := next(_list_unsupported_features(model, form), None):
        feature, reason = unsupported
        raise InputError(f"{form.name} together with {feature} is not supported, since {reason}. Remove one of them.")
    jumps = sp.Tuple(*model.equations.values(), *form.formulas).atoms(sp.Heaviside, sp.sign)
    if any(jump.has(*map(sp.Symbol, model.states)) for jump in jumps):
        raise InputError(
            f"{form.name} together with a step in a state is not supported, since fixed time steps cannot locate the "
            "crossing. Smooth the step with tanh."
        )


def _check_space(model: Model, space: Space) -> None:
    rhs, states = sp.Tuple(*model.equations.values()), list(map(sp.Symbol, model.states))
    if not space.is_periodic:
        if count_spatial_derivatives(rhs) > 2:
            raise InputError('[boundary]: a third or fourth derivative is supported only with "periodic".')
        for state in states:
            if state.name not in space.edges and any(derivative.has(state) for derivative in rhs.atoms(DX)):
                raise InputError(f"[boundary] needs an entry for {model.get_user_name(state.name)}: {_BOUNDARY_HELP}")
    if any(edge.kind == "value" and edge.formula.has(*states) for pair in space.edges.values() for edge in pair):
        raise InputError("[boundary]: a slope may depend on the states, but a value may not.")


def _expand_delays(model: Model, form: EquationClass) -> Model:
    """Return `model` with each delay applied to a single state or input, by a constant lag."""
    stored = set(map(sp.Symbol, (*model.states, *model.inputs)))
    moving = {TIME, *stored, *map(sp.Symbol, model.varying)}

    def shift_formula(formula: sp.Expr, lag: sp.Expr) -> sp.Expr:
        size = model.substitute_known(lag)
        if size.free_symbols & moving or size.is_negative:
            raise InputError("the lag of delay(x, tau) must be a positive number, or a formula of constants.")
        timed = {sp.Symbol(name): value for name, value in model.known.items() if value.has(TIME)}
        if formula.has(*map(sp.Symbol, model.varying)):
            raise InputError("put a varying parameter outside delay(...).")
        return substitute_values(
            substitute_values(formula, timed), {TIME: TIME - lag} | {symbol: DELAY(symbol, lag) for symbol in stored}
        )

    equations = {state: rhs.replace(DELAY, shift_formula) for state, rhs in model.equations.items()}
    delayed = {delay.args[0].name for delay in sp.Tuple(*equations.values()).atoms(DELAY)}
    for state, formula in form.history.items():
        if state not in delayed or formula.has(*stored):
            raise InputError(
                f"[history] {model.get_user_name(state)}: give a formula of t and parameters, "
                "for a state that has a delay."
            )
    return replace(model, equations=equations)


def _apply_natural_bounds(model: Model, form: EquationClass) -> Model:
    """Bound the constants: a lag is positive, an order is at most 1, and a diffusion's sign is not identifiable."""
    rhs, parameters = sp.Tuple(*model.equations.values()), dict(model.parameters)
    bounds = {delay.args[1]: (0.0, math.inf) for delay in rhs.atoms(DELAY)}
    for diffusion in form.forcing.values():
        factors = [factor for factor in sp.Mul.make_args(diffusion) if not rhs.has(factor)]
        bounds |= dict.fromkeys(factors, (0.0, math.inf))
    for state, order in form.orders.items():
        number = model.substitute_known(order)
        if str(order) not in model.constants and not (number.is_number and 0 < number <= 1):
            raise InputError(
                f"[order] {model.get_user_name(state)}: give a number above 0 and up to 1, or a constant's name."
            )
        bounds[order] = _MIN_ORDER, 1.0
    for symbol, (low, high) in bounds.items():
        if (parameter := parameters.get(str(symbol))) is not None:
            low, high = max(low, parameter.minimum), min(high, parameter.maximum)
            if low >= high or not low <= (low if parameter.guess is None else parameter.guess) <= high:
                allowed = "between 0 and 1" if symbol in form.orders.values() else "positive"
                raise InputError(
                    f"[parameters] {model.get_user_name(str(symbol))} is {allowed}. Correct its bounds or its guess."
                )
            in_logs = False if symbol in form.orders.values() else parameter.in_logs
            parameters[str(symbol)] = replace(parameter, minimum=low, maximum=high, in_logs=in_logs)
    return replace(model, parameters=parameters)
