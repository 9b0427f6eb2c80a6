"""Export as SBML Level 3 Version 2: species with reactions or rate rules, and events for doses."""

from __future__ import annotations

from collections.abc import Collection
from itertools import chain
from typing import Any

import libsbml
import numpy as np
import sympy as sp

from dynamics.errors import InputError
from dynamics.expressions import TIME, make_unused_name, substitute_values
from dynamics.formats.sbml import NEXT_STOP
from dynamics.models.reactions import ReactionLaw
from dynamics.results.system import Tabulated
from pipelines.export.exported_model import ExportedModel
from pipelines.text.terminal import sanitize_text

# By SymPy class. Any other function NAME has the node type FUNCTION_NAME.
_NODE_TYPES = {
    "Add": "PLUS",
    "Mul": "TIMES",
    "Pow": "FUNCTION_POWER",
    "UnevaluatedExpr": "PLUS",
    "log": "FUNCTION_LN",
    "asin": "FUNCTION_ARCSIN",
    "acos": "FUNCTION_ARCCOS",
    "atan": "FUNCTION_ARCTAN",
}
_SEGMENT_COUNTS = [2**power for power in range(4, 14)]
_SPLINE_TOLERANCE = 1e-4  # relative to the curve's largest magnitude
_UNREACHABLE_TIME = 1e300


def export_sbml(model: ExportedModel) -> str:
    """Return the SBML text. SBML's time starts at 0, so `t` is a parameter: that time plus the run's start time."""
    if not model.initial_values:
        raise InputError("SBML holds differential equations, and a distilled formula is none. Choose another format.")
    document = libsbml.SBMLDocument(3, 2)
    sbml_model = _set_attributes(document.createModel(), Name="Exported by ratelaw")
    _set_attributes(sbml_model.createCompartment(), Id="vessel", Size=1.0, Constant=True)
    start_time = model.time_span[0]

    def define_element(element: Any, identifier: str, **attributes: Any) -> None:
        user_name = sanitize_text(model.user_names.get(identifier, identifier))
        _set_attributes(element, Id=identifier, Name=user_name, **attributes)

    for name, value in zip(model.variables, model.initial_values, strict=True):
        define_element(
            sbml_model.createSpecies(),
            name,
            Compartment="vessel",
            InitialAmount=_round_subnormal(value),
            HasOnlySubstanceUnits=True,
            BoundaryCondition=False,
            Constant=False,
        )
    rate_names = {law.rate.name for law in model.reactions}  # a reaction's identifier stands for its rate
    for name, value in model.constants.items():
        if name not in rate_names:
            define_element(sbml_model.createParameter(), name, Value=_round_subnormal(value), Constant=True)
    for name, formula in model.initial_formulas.items():
        if not formula.is_number:
            _set_attributes(sbml_model.createInitialAssignment(), Symbol=name, Math=_convert_formula(formula))
    assignments = {
        TIME.name: _build_node("PLUS", _build_time_node(), start_time),
        **{name: _convert_table(table) for name, table in model.tables.items()},
        **{name: _convert_formula(formula) for name, formula in model.definitions.items() if name not in rate_names},
    }
    for name, node in assignments.items():
        define_element(sbml_model.createParameter(), name, Constant=False)
        _set_attributes(sbml_model.createAssignmentRule(), Variable=name, Math=node)
    _add_dynamics(sbml_model, model)
    # The assignments of one event are simultaneous, whereas separate events fire in an undefined order.
    for time, amounts in model.dose_totals.items():
        # A simulator fires slightly off this time, where an input may already have its next value.
        inputs = {sp.Symbol(name): float(table.signal.at(time)) for name, table in model.tables.items()}
        event = _create_event(sbml_model, _build_node("RELATIONAL_GT", _build_time_node(), time - start_time))
        for name, amount in amounts.items():
            new_value = sp.Symbol(name) + substitute_values(amount, inputs)
            _set_attributes(event.createEventAssignment(), Variable=name, Math=_convert_formula(new_value))
    _add_restart_events(sbml_model, model)
    return str(libsbml.writeSBMLToString(document))


def _add_dynamics(sbml_model: libsbml.Model, model: ExportedModel) -> None:
    """Add the reactions, and whatever part of each right-hand side they do not account for."""
    reacting_species: set[str] = set()
    for law in model.reactions:
        name = law.rate.name
        rate = model.definitions[name] if name in model.definitions else sp.Float(model.constants[name])
        catalysts = [species for species, count in law.reactants.items() if law.products.get(species) == count]
        reactants, products = (
            {species: count for species, count in side.items() if count and species not in catalysts}
            for side in (law.reactants, law.products)
        )
        _add_reaction(
            sbml_model, model, ReactionLaw(reactants, products, rate), name, model.user_names[name], catalysts
        )
        reacting_species.update(reactants, products)
    used_identifiers = set(model.user_names)
    zero_rates = {law.rate: sp.S.Zero for law in model.reactions}
    for name, formula in model.formulas.items():
        remainder = substitute_values(formula, zero_rates)
        if name not in reacting_species:
            _set_attributes(sbml_model.createRateRule(), Variable=name, Math=_convert_formula(remainder))
        elif not remainder.is_zero:  # SBML forbids a rate rule for a species that a reaction changes
            identifier = make_unused_name(f"other_terms_of_{name}", used_identifiers)
            used_identifiers.add(identifier)
            label = f"Other terms of {model.user_names[name]}"
            _add_reaction(sbml_model, model, ReactionLaw({}, {name: 1}, remainder), identifier, label)


def _add_reaction(
    sbml_model: libsbml.Model,
    model: ExportedModel,
    law: ReactionLaw,
    identifier: str,
    label: str,
    catalysts: Collection[str] = (),
) -> None:
    """Add `law`. Its modifiers are `catalysts`, and any other species in its rate that is on neither side."""
    rate = model.substitute_definitions(law.rate)
    signed_symbols = {
        symbol: sp.Dummy(positive=True) for symbol in rate.free_symbols if model.constants.get(symbol.name, 0) >= 0
    }
    can_be_negative = not substitute_values(rate, signed_symbols).is_nonnegative
    reaction = _set_attributes(
        sbml_model.createReaction(), Id=identifier, Name=sanitize_text(label), Reversible=can_be_negative
    )
    for create_reference, side in ((reaction.createReactant, law.reactants), (reaction.createProduct, law.products)):
        for name, coefficient in side.items():
            _set_attributes(create_reference(), Species=name, Stoichiometry=float(coefficient), Constant=True)
    for name in model.variables:
        if name not in law.reactants | law.products and (name in catalysts or rate.has(sp.Symbol(name))):
            _set_attributes(reaction.createModifier(), Species=name)
    _set_attributes(reaction.createKineticLaw(), Math=_convert_formula(law.rate))


def _add_restart_events(sbml_model: libsbml.Model, model: ExportedModel) -> None:
    """Add events that change no state. A simulator stops at an event, but can step over a pulse in a piecewise."""
    for argument in model.switch_arguments:
        for relation in ("RELATIONAL_GT", "RELATIONAL_LT"):
            _create_event(sbml_model, _build_node(relation, _convert_formula(argument), 0.0))
    stop_times = (np.setdiff1d(model.breakpoints, list(model.dose_totals)) - model.time_span[0]).tolist()
    if not stop_times:
        return
    # One event that reschedules itself, since thousands of events would compile slowly.
    _set_attributes(sbml_model.createParameter(), Id=NEXT_STOP, Value=stop_times[0], Constant=False)
    trigger = _build_node("RELATIONAL_GT", _build_time_node(), _build_node("NAME", Name=NEXT_STOP))
    event = _create_event(sbml_model, trigger)
    cases = chain.from_iterable((time, _build_node("RELATIONAL_LT", _build_time_node(), time)) for time in stop_times)
    next_stop = _build_node("FUNCTION_PIECEWISE", *cases, _UNREACHABLE_TIME)
    _set_attributes(event.createEventAssignment(), Variable=NEXT_STOP, Math=next_stop)


def _create_event(sbml_model: libsbml.Model, trigger: libsbml.ASTNode) -> Any:
    event = _set_attributes(sbml_model.createEvent(), UseValuesFromTriggerTime=False)
    _set_attributes(event.createTrigger(), InitialValue=True, Persistent=True, Math=trigger)
    return event


def _set_attributes(element: Any, **attributes: Any) -> Any:
    """Call the setter of each attribute, and return `element`. libSBML reports a failure only by a return code."""
    for name, value in attributes.items():
        if getattr(element, f"set{name}")(value) != libsbml.LIBSBML_OPERATION_SUCCESS:
            raise InputError(f"SBML cannot hold this result: libSBML refuses its {name}. Choose another format.")
    return element


def _round_subnormal(value: float) -> float:
    """Flush a subnormal number to zero, since libSBML cannot parse one."""
    return float(value) if abs(value) > 1e-307 else 0.0


def _build_node(node_type: str, *children: libsbml.ASTNode | float, **attributes: Any) -> libsbml.ASTNode:
    """Return an AST node. `node_type` is the name of a libSBML constant without its prefix AST_."""
    node = _set_attributes(libsbml.ASTNode(getattr(libsbml, f"AST_{node_type}")), **attributes)
    for child in children:
        if not isinstance(child, libsbml.ASTNode):
            child = _build_node("REAL", Value=_round_subnormal(child))
        node.addChild(child)
    return node


def _build_time_node() -> libsbml.ASTNode:
    return _build_node("NAME_TIME", Name="time")


def _convert_formula(formula: sp.Expr) -> libsbml.ASTNode:
    """Build the AST directly, since libSBML's parser treats names such as `time` and `avogadro` as built-ins."""
    if formula.is_Symbol:
        return _build_node("NAME", Name=formula.name)
    if formula.is_number:
        return _build_node("REAL", Value=_round_subnormal(float(formula)))
    if isinstance(formula, sp.sign | sp.Heaviside):
        value_if_negative, value_at_zero = (-1.0, 0.0) if isinstance(formula, sp.sign) else (0.0, 0.5)
        is_positive = _build_node("RELATIONAL_GT", _convert_formula(formula.args[0]), 0.0)
        is_negative = _build_node("RELATIONAL_LT", _convert_formula(formula.args[0]), 0.0)
        return _build_node("FUNCTION_PIECEWISE", 1.0, is_positive, value_if_negative, is_negative, value_at_zero)
    name = formula.func.__name__
    return _build_node(_NODE_TYPES.get(name, f"FUNCTION_{name.upper()}"), *map(_convert_formula, formula.args))


def _convert_table(table: Tabulated) -> libsbml.ASTNode:
    """Return a piecewise polynomial in `t`, which is constant outside the table's times."""
    knots, coefficients = _fit_piecewise_polynomial(table)
    values = [table.values[0], *map(_build_polynomial_node, knots, coefficients.T)]
    conditions = [_build_node("RELATIONAL_LT", _convert_formula(TIME), knot) for knot in knots]
    return _build_node("FUNCTION_PIECEWISE", *chain(*zip(values, conditions, strict=True)), table.values[-1])


def _build_polynomial_node(start_time: float, coefficients: np.ndarray) -> libsbml.ASTNode | float:
    """Return the polynomial in (t - start_time) in Horner form. `coefficients` start with the highest power."""
    node = coefficients[0]
    for coefficient in coefficients[1:]:
        elapsed = _build_node("MINUS", _convert_formula(TIME), start_time)
        node = _build_node("PLUS", coefficient, _build_node("TIMES", elapsed, node))
    return node


def _fit_piecewise_polynomial(table: Tabulated) -> tuple[np.ndarray, np.ndarray]:
    """Return the knots, and the coefficients with shape (degree + 1, segment_count), highest power first.

    A smooth curve gets the smallest segment count that meets `_SPLINE_TOLERANCE`, since many segments compile slowly.
    """
    times, values = table.times, table.values
    if table.between == "hold":
        return times, np.array([values[:-1]])
    if table.between != "smooth":
        return times, np.array([np.diff(values) / np.diff(times), values[:-1]])
    from scipy.interpolate import CubicSpline

    interpolant = CubicSpline(times, values)
    for segment_count in _SEGMENT_COUNTS:
        knots = np.linspace(times[0], times[-1], segment_count + 1)
        spline = CubicSpline(knots, interpolant(knots))
        if np.abs(spline(times) - values).max() <= _SPLINE_TOLERANCE * np.abs(values).max():
            break
    return knots, spline.c
