"""Reading of SBML into a `Network`. An untranslated feature that would change the dynamics is rejected by name."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.parsers import expat

import lazy_loader

from dynamics.errors import InputError, add_error_prefix, suggest_name
from dynamics.files import read_text
from dynamics.formats.mathematics import (
    BooleanFormula,
    add_parentheses,
    format_number,
    format_operation,
    format_product,
    format_sum,
    parse_number,
)
from dynamics.formats.network import Cutoff, Event, Network
from dynamics.models.file import MAX_STATES

libsbml: Any = lazy_loader.load("libsbml")  # takes 0.5 s to import, which must not delay a fit from a model file

MAX_DEPTH = 300  # of XML's elements, which libSBML reads by recursion
MAX_ENTITIES = 3000
NEXT_STOP = "_next_stop"  # in an export, the time of the next restart; no name of a model starts with an underscore
_MAX_OPERATION_COUNT = 300_000  # after function calls are inlined
_MAX_INLINE_LENGTH = 500  # in characters; a subexpression this long becomes a named rule
_OPERATORS = {"+": "plus", "-": "minus", "*": "times", "/": "divide", "^": "power"}
_RESERVED_NAMES = ("t", "time", "experiment")  # the time in formulas, and the first columns of a table
_REVERSED_COMPARISONS = {"lt": "gt", "leq": "geq", "gt": "lt", "geq": "leq"}


def read_sbml(path: Path) -> Network:
    with add_error_prefix(str(path)):
        _check_xml(text := read_text(path))
        document = libsbml.readSBMLFromString(text)
        for error in map(document.getError, range(document.getNumErrors())):
            if error.getErrorId() == libsbml.RequiredPackagePresent or error.isError() or error.isFatal():
                reason = " ".join(error.getMessage().split())
                reason = reason if len(reason) < 250 else f"{error.getShortMessage()}."
                raise InputError(f"line {error.getLine()} is not valid SBML: {reason}")
        if document.getModel() is None:
            raise InputError("holds no SBML model. Check that it is the right file.")
        for plugin in map(document.getPlugin, range(document.getNumPlugins())):
            package = plugin.getPackageName()
            is_unused = package == "comp" and not document.getModel().getPlugin(package).getNumSubmodels()
            is_required = document.getLevel() > 2 and document.getPackageRequired(package)
            if is_required and not is_unused and package != "l3v2extendedmath":
                raise _build_unsupported_error(f"the SBML package '{package}'", "Export the model as plain SBML.")
        try:
            return _SbmlReader(document.getModel()).read()
        except RecursionError:
            raise InputError("a formula is nested too deeply, or a function calls itself.") from None


def _check_xml(text: str) -> None:
    """Check the size limits, and reject a DOCTYPE, before libSBML parses `text`.

    No XML entity can be declared without a DOCTYPE, and SBML never needs one.
    """
    child_counts = [0]  # of each open element; libSBML nests a sum one level per term

    def reject_doctype(*_: Any) -> None:
        raise InputError("has a DOCTYPE, which can declare entities and name other files. Remove it: SBML needs none.")

    def handle_start_element(name: str, _: Any) -> None:
        child_counts[-1] += 1
        child_counts.append(0 if name.endswith("apply") else -(10**9))  # only <apply> has a limit on its children
        if len(child_counts) > MAX_DEPTH or child_counts[-2] > MAX_ENTITIES:
            raise InputError(f"is past the limit of {MAX_DEPTH} nested elements, or {MAX_ENTITIES} terms in a sum.")

    parser = expat.ParserCreate()
    parser.StartDoctypeDeclHandler, parser.StartElementHandler = reject_doctype, handle_start_element
    parser.EndElementHandler = lambda _: child_counts.pop()
    try:
        parser.Parse(text, True)
    except expat.ExpatError as error:
        raise InputError(f"is not XML ({error}). Check that it is the right file, and whole.") from None


def _build_unsupported_error(feature: str, hint: str = "") -> InputError:
    return InputError(f"{feature} is not supported. {hint}".strip())


class _SbmlReader:
    def __init__(self, model: Any):
        self.model, self.operation_count = model, 0
        entity_lists = model.getListOfCompartments(), model.getListOfSpecies(), model.getListOfParameters()
        self.entities = {entity.getId(): entity for entities in entity_lists for entity in entities}
        identifiers = [*self.entities, *(reaction.getId() for reaction in model.getListOfReactions())]
        if len(identifiers) + model.getNumEvents() > MAX_ENTITIES:
            raise InputError(f"the limit is {MAX_ENTITIES} species, parameters, reactions and events together.")
        if sum(map(len, entity_lists)) + model.getNumReactions() > len(set(identifiers)):
            raise InputError("two of its species, parameters, compartments or reactions have the same id. Rename one.")
        self.network = Network(used_names=set(identifiers))
        self.names = {
            name: self.network.allocate_name(f"{name}_") if name in _RESERVED_NAMES else name for name in identifiers
        }
        self.network.names, self.network.formula_names = self.names, dict(self.names)
        self.subexpression_names: dict[str, str] = {}

    def read(self) -> Network:
        model, network = self.model, self.network
        if model.getNumConstraints():
            raise _build_unsupported_error("a constraint", "Remove it from the model.")
        # An event that sets nothing, or only the time of its own next firing, merely restarts a solver.
        events = {
            number: event
            for number, event in enumerate(model.getListOfEvents(), 1)
            if any(assignment.getVariable() != NEXT_STOP for assignment in event.getListOfEventAssignments())
        }
        cutoffs = [self._read_cutoff(event) for event in events.values()]
        network.initial_values = {
            self.names[name]: self._read_initial_value(entity) for name, entity in self.entities.items()
        }
        for assignment in model.getListOfInitialAssignments():
            with add_error_prefix(f"the initial assignment of '{assignment.getSymbol()}'"):
                text = self._translate_math(assignment.getMath())
                network.initial_values[self._resolve_target(assignment.getSymbol())] = text
        for rule in model.getListOfRules():
            if rule.isAlgebraic():
                raise _build_unsupported_error("an algebraic rule", "Solve it for one quantity, as an assignment rule.")
            with add_error_prefix(f"the rule for '{rule.getVariable()}'"):
                name, text = self._resolve_target(rule.getVariable()), self._translate_math(rule.getMath())
            if rule.isRate():
                network.right_hand_sides[name] = text
            else:
                network.rules[name] = text
                del network.initial_values[name]
        self._read_reactions()
        for (number, event), cutoff in zip(events.items(), cutoffs, strict=True):
            with add_error_prefix(f"the event '{event.getId() or number}'"):
                if cutoff and network.is_zero_with(network.right_hand_sides.get(cutoff.state, "1"), cutoff.term):
                    network.cutoffs.append(cutoff)
                else:
                    network.events.append(self._read_event(event, event.getId() or str(number)))
        if len(network.right_hand_sides) > MAX_STATES:
            raise InputError(f"it has {len(network.right_hand_sides)} states, and the limit is {MAX_STATES}.")
        return network

    def _resolve_target(self, identifier: str) -> str:
        if self.names.get(identifier) not in self.network.initial_values:
            raise InputError("it must set a species, a parameter or a compartment that no assignment rule sets.")
        return self.names[identifier]

    def _read_initial_value(self, entity: Any) -> str | None:
        if not isinstance(entity, libsbml.Species):
            value = entity.getSize() if isinstance(entity, libsbml.Compartment) else entity.getValue()
            is_set = entity.isSetSize() if isinstance(entity, libsbml.Compartment) else entity.isSetValue()
            return format_number(value) if is_set and math.isfinite(value) else None
        volume = self._get_volume_name(entity, include_amounts=True)
        is_amount = self._get_volume_name(entity) is None
        if entity.isSetInitialAmount() and math.isfinite(entity.getInitialAmount()):
            amount = format_number(entity.getInitialAmount())
            return amount if is_amount or amount == "0" else f"{amount}/{volume}"
        if entity.isSetInitialConcentration() and math.isfinite(entity.getInitialConcentration()):
            concentration = format_number(entity.getInitialConcentration())
            return format_product(concentration, (volume or "1") if is_amount else "1")
        return None

    def _get_volume_name(self, species: Any, include_amounts: bool = False) -> str | None:
        """Return the name of the compartment of `species`, or None if that has no dimensions.

        A species whose symbol is an amount also gives None, unless `include_amounts`.
        """
        if (compartment := self.model.getCompartment(species.getCompartment())) is None:
            raise InputError(f"the species '{species.getId()}' is in no compartment of the model. Add it.")
        is_amount = species.getHasOnlySubstanceUnits() and not include_amounts
        return None if is_amount or compartment.getSpatialDimensionsAsDouble() == 0 else self.names[compartment.getId()]

    def _read_reactions(self) -> None:
        """Add each reaction's rate as a rule, and the right-hand side of each species that changes."""
        network = self.network
        rate_terms: dict[str, list[str]] = {species.getId(): [] for species in self.model.getListOfSpecies()}
        for reaction in self.model.getListOfReactions():
            rate, kinetic_law = self.names[reaction.getId()], reaction.getKineticLaw()
            with add_error_prefix(f"the reaction '{reaction.getId()}'"):
                if kinetic_law is None or (reaction.isSetFast() and reaction.getFast()):
                    raise _build_unsupported_error(
                        "a fast reaction" if kinetic_law else "a reaction with no kinetic law", "Give its rate."
                    )
                local_names = {}
                for parameter in map(kinetic_law.getParameter, range(kinetic_law.getNumParameters())):
                    local_names[parameter.getId()] = network.allocate_name(f"{rate}_{parameter.getId()}")
                    network.initial_values[local_names[parameter.getId()]] = self._read_initial_value(parameter)
                network.rules[rate] = self._translate_math(kinetic_law.getMath(), local_names)
                for sign, references in (("-", reaction.getListOfReactants()), ("", reaction.getListOfProducts())):
                    for reference in references:
                        if reference.getSpecies() not in rate_terms:
                            raise InputError(f"'{reference.getSpecies()}' is not a species of the model.")
                        term = sign + format_product(self._read_stoichiometry(reference), rate)
                        rate_terms[reference.getSpecies()].append(term)
        self._add_species_equations(rate_terms)

    def _add_species_equations(self, rate_terms: Mapping[str, list[str]]) -> None:
        """Add each right-hand side. `rate_terms` holds the signed rates of amount, by species identifier."""
        network = self.network
        reacting_names = [self.names[identifier] for identifier, terms in rate_terms.items() if terms]
        time_dependent = {"t", *network.right_hand_sides, *reacting_names}
        for species in self.model.getListOfSpecies():
            name, volume = self.names[species.getId()], self._get_volume_name(species)
            if name in network.rules or name in network.right_hand_sides:
                continue
            is_changed = not (species.getBoundaryCondition() or species.getConstant())
            derivative = format_sum(*rate_terms[species.getId()]) if is_changed else "0"
            if derivative != "0" and (factor := species.getConversionFactor() or self.model.getConversionFactor()):
                derivative = format_product(self._resolve_identifier(factor, {}), derivative)
            if volume in network.right_hand_sides:  # dilution: a change of volume conserves the amount
                derivative = format_sum(derivative, f"-{format_product(name, network.right_hand_sides[volume])}")
            elif volume in network.rules and (
                network.find_dependencies([volume]) & time_dependent or self.model.getNumEvents()
            ):
                raise _build_unsupported_error(f"a concentration in '{volume}', whose size an assignment rule changes,")
            if derivative != "0":
                network.right_hand_sides[name] = (
                    f"{add_parentheses(derivative, '+-')}/{volume}" if volume else derivative
                )

    def _read_stoichiometry(self, reference: Any) -> str:
        node = reference.getStoichiometryMath().getMath() if reference.isSetStoichiometryMath() else None
        return format_number(reference.getStoichiometry()) if node is None else self._translate_math(node)

    def _read_trigger_comparison(self, event: Any) -> tuple[str, Any, Any] | None:
        """Return (relation, left, right) if the trigger of `event` is one inequality, and otherwise None."""
        node = event.getTrigger().getMath() if event.getTrigger() else None
        if (
            node is None
            or not node.isRelational()
            or node.getName() not in _REVERSED_COMPARISONS
            or node.getNumChildren() != 2
        ):
            return None
        return node.getName(), node.getChild(0), node.getChild(1)

    def _read_cutoff(self, event: Any) -> Cutoff | None:
        """Translate an event that sets a quantity to 0 below a threshold, or return None for any other event.

        Every formula then reads the quantity times a step function, which is valid if nothing increases it again.
        """
        comparison, assignments = self._read_trigger_comparison(event), list(event.getListOfEventAssignments())
        if comparison is None or len(assignments) != 1 or event.isSetDelay() or assignments[0].getMath() is None:
            return None
        relation, left, right = comparison
        target, value = assignments[0].getVariable(), assignments[0].getMath()
        is_threshold_test = (
            relation in ("lt", "leq") and left.getName() == target and right.isNumber() and value.isNumber()
        )
        if not (is_threshold_test and target in self.entities and value.getValue() == 0 < right.getValue()):
            return None
        name = self.names[target]
        if self.network.formula_names[target] != name:  # an earlier event already has a threshold for it
            return None
        self.network.formula_names[target] = term = self.network.allocate_name(f"{name}_left")
        self.network.rules[term] = f"{name}*step({name} - {format_number(right.getValue())})"
        return Cutoff(name, term, right.getValue(), not event.getTrigger().getInitialValue())

    def _read_event(self, event: Any, name: str) -> Event:
        if event.isSetDelay() and parse_number(self._translate_math(event.getDelay().getMath())) != 0:
            raise _build_unsupported_error("an event with a delay", "Add the delay to the time in its trigger.")
        if (comparison := self._read_trigger_comparison(event)) is None:
            raise _build_unsupported_error(
                "a trigger that is not one comparison", "Only a trigger such as time >= 10 is."
            )
        relation, left, right = comparison
        if right.getType() == libsbml.AST_NAME_TIME:
            relation, left, right = _REVERSED_COMPARISONS[relation], right, left
        if relation not in ("gt", "geq") or left.getType() != libsbml.AST_NAME_TIME:
            raise _build_unsupported_error("an event that a state triggers", "Only a trigger such as time >= 10 is.")
        assignments = {
            self._resolve_target(assignment.getVariable()): self._translate_math(assignment.getMath())
            for assignment in event.getListOfEventAssignments()
        }
        for species in self.model.getListOfSpecies():
            species_name, volume = self.names[species.getId()], self._get_volume_name(species)
            if volume in assignments and species_name in assignments:
                raise _build_unsupported_error(
                    f"an event that sets both '{species_name}' and its compartment", "Make them two events."
                )
            if volume in assignments and species_name in self.network.initial_values:  # the amount is conserved
                concentration = self.network.formula_names[species.getId()]
                assignments[species_name] = f"{concentration}*{volume}/{add_parentheses(assignments[volume])}"
        may_fire_at_start = not event.getTrigger().getInitialValue()
        is_sequential = not event.getUseValuesFromTriggerTime()
        trigger_time = self._translate_math(right)
        return Event(name, trigger_time, relation == "geq", may_fire_at_start, is_sequential, assignments)

    def _resolve_identifier(self, identifier: str, local_names: Mapping[str, str]) -> str:
        if identifier not in local_names and identifier not in self.names:
            if isinstance(self.model.getElementBySId(identifier), libsbml.SpeciesReference):
                raise _build_unsupported_error(f"the stoichiometry '{identifier}' in a formula", "Write its value.")
            raise InputError(f"'{identifier}' is not defined.{suggest_name(identifier, self.names)}")
        return local_names.get(identifier) or self.network.formula_names[identifier]

    def _translate_math(self, node: Any, local_names: Mapping[str, str] | None = None) -> str:
        """Return the MathML `node` as a formula. `local_names` maps local parameters or function arguments."""
        self.operation_count += 1
        if node is None:
            raise InputError("it has no formula. Give one, or remove it.")
        if self.operation_count > _MAX_OPERATION_COUNT:
            raise InputError(f"the model's formulas are past the limit of {_MAX_OPERATION_COUNT:,} operations.")
        node_type = node.getType()
        if node_type in (libsbml.AST_NAME, libsbml.AST_NAME_TIME):
            return self._resolve_identifier(node.getName(), local_names or {}) if node_type == libsbml.AST_NAME else "t"
        if node_type in (libsbml.AST_CONSTANT_TRUE, libsbml.AST_CONSTANT_FALSE):
            return BooleanFormula(int(node_type == libsbml.AST_CONSTANT_TRUE))
        if node.isNumber() or node.isConstant():
            constants = {libsbml.AST_CONSTANT_PI: math.pi, libsbml.AST_CONSTANT_E: math.e}
            if node_type == libsbml.AST_REAL_E:
                return format_number(float(f"{node.getMantissa():.17f}e{node.getExponent()}"))
            return format_number(constants.get(node_type, node.getValue()))
        arguments = [self._translate_math(node.getChild(index), local_names) for index in range(node.getNumChildren())]
        if node_type == libsbml.AST_FUNCTION:
            function = self.model.getFunctionDefinition(node.getName())
            if function is None or function.getNumArguments() != len(arguments):
                raise InputError(f"no function '{node.getName()}' of {len(arguments)} arguments is defined.")
            names = [function.getArgument(index).getName() for index in range(len(arguments))]
            return self._translate_math(function.getBody(), dict(zip(names, arguments, strict=True)))
        csymbol_names = {libsbml.AST_FUNCTION_DELAY: "delay", libsbml.AST_FUNCTION_RATE_OF: "rateOf"}
        operation = (
            _OPERATORS[node.getCharacter()] if node.isOperator() else csymbol_names.get(node_type, node.getName())
        )
        if len(arguments) == 1:  # MathML's defaults
            operation = {"log": "log10", "root": "sqrt"}.get(operation, operation)
        text = format_operation(str(operation), arguments[::-1] if operation == "log" else arguments)
        if len(text) < _MAX_INLINE_LENGTH or isinstance(text, BooleanFormula):
            return text
        if text not in self.subexpression_names:
            self.subexpression_names[text] = self.network.allocate_name("part")
            self.network.rules[self.subexpression_names[text]] = text
        return self.subexpression_names[text]
