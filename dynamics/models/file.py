"""Parsing and validation of a model, from TOML or from a dict of the same structure with text or SymPy formulas."""

from __future__ import annotations

import math
import os
import re
import tomllib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import sympy as sp

from dynamics.errors import InputError, add_error_prefix, require_among, suggest_name
from dynamics.expressions import (
    TIME,
    differentiate,
    find_names,
    make_safe_names,
    make_unused_name,
    parse_formula,
)
from dynamics.files import read_text
from dynamics.models import entries, reactions
from dynamics.models.definition import Dosing, Input, Model, NoiseChoice, NormalPrior, Observation, Steady, Unknown
from dynamics.models.document import convert_to_plain_data, normalize_sections, reduce_to_first_order
from dynamics.models.entries import validate_option, validate_options
from dynamics.models.form_file import apply_equation_class, build_operators, parse_boundary_conditions, parse_space
from dynamics.models.forms import DELAY, EquationClass
from dynamics.observation.specification import KINDS, normalize_kind

ModelSource = Model | Mapping[str, Any] | str | os.PathLike[str]

MAX_STATES = 100
MAX_PARAMETERS = 500
MAX_FILE_BYTES = 1_000_000
MAX_EXPANDED_LENGTH = 20_000  # characters of a formula once its named terms are expanded
_SINGLE_UNKNOWN_CALL = re.compile(r"\s*unknown\s*\([^()]*\)\s*", re.IGNORECASE)


def load_model(model: ModelSource, source: str = "the model") -> Model:
    """Return a validated model from the path of a TOML file, or from an equivalent dict with text or SymPy formulas.

    `source` names a dict in error messages.
    """
    if isinstance(model, Model):
        return model
    source = source if isinstance(model, Mapping) else str(model)
    with add_error_prefix(source):
        document = convert_to_plain_data(model if isinstance(model, Mapping) else read_toml(Path(model)))
        return _ModelParser(normalize_sections(document)).parse_model(source)


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_FILE_BYTES)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"is not valid TOML: {error}. Put formulas, and names with Greek letters or primes, in double quotes."
        ) from None


def _compute_total_derivative(model: Model, formula: sp.Expr) -> sp.Expr:
    """Return d(formula)/dt along the solutions of `model`, by the chain rule."""
    formula = model.substitute_known(formula)
    if formula.has(*map(sp.Symbol, (*model.varying, *model.inputs))):
        raise InputError(
            "[observe]: put inputs, varying parameters and open terms outside increase(...), or in an equation."
        )
    if formula.has(DELAY):
        raise InputError("[observe]: increase(...) cannot hold delay(...). Count a state whose equation has the delay.")
    terms = [
        differentiate(formula, sp.Symbol(state)) * right_hand_side for state, right_hand_side in model.equations.items()
    ]
    return sp.Add(differentiate(formula, TIME), *terms)


def _check_parameter_usage(model: Model) -> None:
    """Raise InputError if an initial condition uses an open term, or no formula uses a parameter."""
    if sp.Tuple(*model.initial.values()).has(*map(sp.Symbol, model.open_terms)):
        raise InputError("[initial]: a start cannot use a term that is left open.")
    noise_formulas = sp.Tuple(*(noise.stated for noise in model.noise.values() if noise.stated is not None))
    used_names = model.used | {symbol.name for symbol in noise_formulas.free_symbols}
    for name, parameter in model.parameters.items():
        if name not in used_names and parameter.log_density is None:
            section = "terms" if name in model.open_terms else "parameters"
            raise InputError(f"[{section}] {model.symbols[name]}: no formula uses it. Use it, or remove it.")


class _ModelParser:
    """Builds a `Model` from a normalised document."""

    def __init__(self, document: dict[str, Any]):
        self.document = document
        self.sections = defaultdict(dict, document)
        self.reactions = reactions.read_reaction_entries(self.sections["reactions"])
        self.equations = reduce_to_first_order(self.sections["equations"])
        for species in reactions.list_reacting_states(self.reactions, self.sections):
            self.equations.setdefault(species, 0)
        if not self.equations:
            raise InputError(
                'there are no equations. Add an [equations] section with lines such as x = "-k*x", '
                'or a [reactions] section with lines such as "A -> B" = "k".'
            )
        other_names = [name for section in ("inputs", "terms", "space") for name in self.sections[section]]
        parameters = reactions.add_rate_constants(
            self.reactions, self.sections["parameters"], [*self.equations, *other_names]
        )
        self.unknown_parameters = {name: entry for name, entry in parameters.items() if isinstance(entry, dict)}
        self.known_parameters = {
            name: entry for name, entry in parameters.items() if name not in self.unknown_parameters
        }
        if len(self.equations) > MAX_STATES or len(parameters) > MAX_PARAMETERS:
            raise InputError(f"the limit is {MAX_STATES} states and {MAX_PARAMETERS} parameters.")
        names = [*self.equations, *parameters, *other_names]
        for name in names:
            if name == "t" or names.count(name) > 1:
                raise InputError(f"'{name}' {'is time' if name == 't' else 'is defined twice'}. Choose another name.")
        self.safe_names = make_safe_names(names)
        self.values: dict[str, sp.Expr] = {name: sp.Symbol(safe) for name, safe in self.safe_names.items()}
        self.states = [self.values[name] for name in self.equations]
        self.expanded_lengths: dict[str, int] = {}  # in characters, by defined name
        # Filled while the entries are parsed:
        self.open_terms: dict[str, tuple[str, ...]] = {}
        self.counters: dict[str, sp.Expr] = {}  # safe name -> the formula whose increase it counts
        self.dose_inputs: dict[str, Input] = {}
        self.infusion_terms: dict[str, sp.Expr] = {}  # by state: what infusions add to its right-hand side

    def parse_model(self, source: str) -> Model:
        sections, initial = self.sections, dict(self.sections["initial"])
        self.values |= self._expand_definitions("terms", sections["terms"], self.values)
        equations = self._parse_entries(
            "equations", self.equations, lambda name, text: self._parse_right_hand_side(f"unknown_{name}", text)
        )
        parse_rate = partial(self._parse_right_hand_side, "unknown_rate")
        laws = tuple(reactions.build_reaction_law(entry, self.values, parse_rate) for entry in self.reactions)
        for name in self.equations:
            equations[self.safe_names[name]] += reactions.compute_net_production(laws, name)
        known = self._expand_definitions("parameters", self.known_parameters, {})
        start_time = validate_option("[initial] t", initial.pop("t"), entries.TIME_OR_DATE) if "t" in initial else None
        observe = self._parse_entries("observe", sections["observe"], self._parse_observation, rename=False)
        noise = self._parse_entries("noise", sections["noise"], self._parse_noise, rename=False)
        doses = self._parse_entries("doses", dict(enumerate(sections["doses"], 1)), self._parse_dose)
        parameters = self._parse_entries("parameters", self.unknown_parameters, self._parse_parameter)
        initial_states = self._parse_state_entries("initial", initial, self._parse_formula)
        model = Model(
            source=source,
            document=self.document,
            symbols={safe_name: name for name, safe_name in self.safe_names.items()},
            equations={
                state: right_hand_side + self.infusion_terms.get(state, 0)
                for state, right_hand_side in equations.items()
            },
            known={self.safe_names[name]: value for name, value in known.items()},
            parameters=parameters | dict.fromkeys(self.open_terms, Unknown(varying=True)),
            initial=initial_states | dict.fromkeys(self.counters, sp.S.Zero),
            start_time=start_time,
            observe=observe,
            noise=noise,
            inputs=self._parse_entries("inputs", sections["inputs"], self._parse_input) | self.dose_inputs,
            doses=tuple(doses.values()),
            open_terms=self.open_terms,
            counters=tuple(self.counters),
            steady=self._parse_steady_state(sections["steady"]) if "steady" in self.document else None,
            reactions=laws,
        )
        model = apply_equation_class(model, self._parse_equation_class())
        counter_equations = {name: _compute_total_derivative(model, formula) for name, formula in self.counters.items()}
        model = replace(model, equations={**model.equations, **counter_equations})
        _check_parameter_usage(model)
        return model

    def _parse_entries(
        self, section: str, section_entries: Mapping[Any, Any], parse_entry: Any, *, rename: bool = True
    ) -> dict[str, Any]:
        """Return `parse_entry(name, entry)` for each entry, keyed by its safe name if `rename`."""
        result = {}
        for name, entry in section_entries.items():
            with add_error_prefix(f"[{section}] {name}"):
                result[self.safe_names.get(name, name) if rename else name] = parse_entry(name, entry)
        return result

    def _parse_state_entries(
        self, section: str, section_entries: Mapping[str, Any], parse_entry: Callable[[Any], Any]
    ) -> dict[str, Any]:
        """Like `_parse_entries`, for a section whose keys must be states."""
        with add_error_prefix(f"[{section}]"):
            for name in section_entries:
                require_among(name, self.equations, "a state")
        return self._parse_entries(section, section_entries, lambda _, entry: parse_entry(entry))

    def _register_name(self, base_name: str) -> str:
        """Add an unused name derived from `base_name` to the model, and return its safe identifier."""
        name = make_unused_name(base_name, self.safe_names)
        self.safe_names[name] = make_safe_names([*self.safe_names.values(), name])[name]
        return self.safe_names[name]

    def _find_undefined_names(self, text: Any) -> list[str]:
        return [name for name in find_names(str(text)[:MAX_EXPANDED_LENGTH]) if name not in (*self.values, "t", "pi")]

    def _parse_right_hand_side(self, label: str, text: Any, values: Mapping[str, sp.Expr] | None = None) -> sp.Expr:
        """Parse a formula that may call unknown(...). The names of its open terms derive from `label`."""

        def add_open_term(*arguments: sp.Expr) -> sp.Expr:
            if not set(arguments) <= {TIME, *self.states, *(self.values[name] for name in self.sections["inputs"])}:
                raise InputError("unknown(...) takes the names of states and inputs, or t, as in unknown(x, y).")
            is_entire_term = label in self.sections["terms"] and _SINGLE_UNKNOWN_CALL.fullmatch(str(text))
            name = self.safe_names[label] if is_entire_term else self._register_name(label)
            self.open_terms[name] = tuple(argument.name for argument in dict.fromkeys(arguments))
            return sp.Symbol(name)

        return self._parse_formula(text, values, unknown=add_open_term, **build_operators(self.document))

    def _parse_formula(self, text: Any, values: Mapping[str, sp.Expr] | None = None, **functions: Any) -> sp.Expr:
        if isinstance(text, bool | dict | list):
            raise InputError(
                f"expected a number or a formula in quotes, not {text!r}. An unknown goes under [parameters], "
                "as k = {} or k = { min = 0, max = 1 }."
            )
        if self._compute_expanded_length(str(text)) > MAX_EXPANDED_LENGTH:
            raise InputError(f"with its terms written out, this is past the limit of {MAX_EXPANDED_LENGTH} characters.")
        values = self.values if values is None else values
        for name in find_names(str(text)):
            if name in self.values and name not in values:
                raise InputError(f"a known parameter may use t and other known parameters, but not '{name}'.")
            if name not in (*values, "t", "pi"):
                raise InputError(
                    f"'{name}' is not defined.{suggest_name(name, values)} If it is a parameter, list it under "
                    f"[parameters]: {name} = {{}} makes it an unknown constant."
                )
        return parse_formula(str(text), values, functions=functions)

    def _compute_expanded_length(self, text: str) -> int:
        if len(text) > MAX_EXPANDED_LENGTH:
            return len(text)
        return len(text) + sum(self.expanded_lengths.get(name, 0) * text.count(name) for name in find_names(text))

    def _expand_definitions(
        self, section: str, texts: Mapping[str, Any], outer_values: Mapping[str, sp.Expr]
    ) -> dict[str, sp.Expr]:
        """Return the expanded formulas of `texts`, which may refer to one another in any order.

        Only the formulas of [terms] have `outer_values`, and only they may call unknown(...).
        """
        dependencies = {
            name: set(find_names(str(text)[:MAX_EXPANDED_LENGTH])) & set(texts) for name, text in texts.items()
        }
        values = dict(outer_values)
        try:
            order = list(TopologicalSorter(dependencies).static_order())
        except CycleError as error:
            raise InputError(f"[{section}] {' -> '.join(error.args[1])} define one another in a cycle.") from None
        for name in order:
            with add_error_prefix(f"[{section}] {name}"):
                if outer_values:
                    values[name] = self._parse_right_hand_side(name, texts[name], values)
                else:
                    values[name] = self._parse_formula(texts[name], values)
            self.expanded_lengths[name] = self._compute_expanded_length(str(texts[name]))
        return {name: values[name] for name in texts}

    def _parse_parameter(self, name: str, entry: Mapping[str, Any]) -> Unknown:
        options = validate_options(entry, entries.PARAMETER)
        minimum, maximum = options.get("min", -math.inf), options.get("max", math.inf)
        guess = options.get("guess")
        varying = options.get("varying") or "form" in options
        per_run = options.get("per_run", False)
        if not minimum < maximum:
            raise InputError("min must be less than max.")
        if guess is not None and not minimum <= guess <= maximum:
            raise InputError("guess must lie between min and max.")
        if per_run == "random" and (minimum not in (0, -math.inf) or maximum < math.inf):
            raise InputError("a random constant is log-normal with min = 0, or else normal. It takes no other bound.")
        if varying and per_run:
            raise InputError("a varying parameter is one curve for all runs. Remove per_run, or fit each run alone.")
        normal_prior = log_density = None
        for kind, arguments in validate_options(options.get("prior", {}), entries.PRIOR, "a kind of prior").items():
            if varying or not (kind == "log_density" or minimum < arguments[0] < maximum):
                raise InputError("a prior is for a constant, and its centre must lie between min and max.")
            if kind != "log_density":
                normal_prior = NormalPrior(arguments[0], arguments[1], in_logs=kind == "lognormal")
            elif (log_density := self._parse_formula(arguments)).free_symbols - {self.values[name]}:
                raise InputError(f"log_density must be a formula of {name} alone.")
        if normal_prior and normal_prior.in_logs:
            minimum = max(minimum, 0.0)
        is_log_scaled = options["scale"] == "log" if "scale" in options else None
        if is_log_scaled and minimum < 0:
            raise InputError('scale = "log" needs a min of 0 or more.')
        formula = self._parse_parameter_formula(options["form"]) if "form" in options else None
        parameter = Unknown(minimum, maximum, varying, per_run is True, formula, guess, normal_prior)
        return replace(parameter, random=per_run == "random", in_logs=is_log_scaled, log_density=log_density)

    def _parse_parameter_formula(self, text: Any) -> sp.Expr:
        """Parse the `form` of a varying parameter. Its undefined names are constants to fit."""
        new_names = self._find_undefined_names(text)
        safe_names = make_safe_names([*self.safe_names, *new_names])
        formula = self._parse_formula(text, self.values | {name: sp.Symbol(safe_names[name]) for name in new_names})
        if formula.has(*(self.values[name] for name in self.unknown_parameters)):
            raise InputError("a form cannot use a name of the model's unknown parameters. Rename its constants.")
        return formula

    def _parse_observation(self, model_side: str, table_side: Any) -> Observation:
        if not isinstance(table_side, str):
            raise InputError("name a column, or a formula of columns, in quotes.")

        def add_counter(*arguments: sp.Expr) -> sp.Expr:
            if len(arguments) > 1 or not arguments[0].has(*self.states):
                raise InputError("increase(...) takes one formula of the states, as in increase(I + R).")
            name = self._register_name("increase")
            self.counters[name] = arguments[0]
            return sp.Symbol(name)

        if model_side in self.values:
            formula = self.values[model_side]
        else:
            formula = self._parse_formula(model_side, increase=add_counter)
        varying_symbols = [
            self.values[name]
            for name, entry in self.unknown_parameters.items()
            if entry.get("varying") or "form" in entry
        ]
        is_time_dependent = formula.has(*self.states, *varying_symbols, *map(sp.Symbol, self.counters))
        if not is_time_dependent and model_side not in self.sections["terms"]:
            raise InputError(
                "the left side must hold a state or a varying parameter; the table's column goes on the right."
            )
        return Observation(formula, table_side)

    def _parse_noise(self, _: str, entry: Any) -> NoiseChoice:
        if not isinstance(entry, dict):
            kind = normalize_kind(str(entry))
            require_among(kind, KINDS, "a kind of noise")
            return NoiseChoice(kind)
        options = validate_options(entry, entries.NOISE)
        if "sd" not in options:
            raise InputError("give the sd too: a number, or a formula of parameters, states and columns.")
        text = str(entry["sd"])[: MAX_EXPANDED_LENGTH + 1]
        names = find_names(text)
        if "kind" not in options and {*self.unknown_parameters, *self.sections["terms"]}.isdisjoint(names):
            return NoiseChoice("normal", options["sd"])
        name_by_column = {column: self._register_name(f"{column} cell") for column in self._find_undefined_names(text)}
        sd_formula = self._parse_formula(
            text, self.values | {column: sp.Symbol(name) for column, name in name_by_column.items()}
        )
        if sd_formula.is_number and not sd_formula > 0:
            raise InputError("sd must be positive.")
        columns = tuple((name, column) for column, name in name_by_column.items())
        return NoiseChoice(options.get("kind", "normal"), None, sd_formula, columns)

    def _parse_steady_state(self, entry: Mapping[str, Any]) -> Steady:
        with add_error_prefix("[steady]"):
            options = validate_options(entry, entries.STEADY)
            input_types = dict.fromkeys(self.sections["inputs"], entries.STEADY_VALUE)
            inputs = validate_options(options.pop("inputs", {}), input_types, "an input")
        return Steady(**options, inputs={self.safe_names[name]: value for name, value in inputs.items()})

    def _parse_input(self, name: str, entry: Any) -> Input:
        options = validate_options(entry if isinstance(entry, dict) else {"column": entry}, entries.INPUT)
        return Input(str(options.get("column", name)), options.get("between", "hold"))

    def _parse_equation_class(self) -> EquationClass:
        history, orders, process_noise = (
            self._parse_state_entries(section, self.sections[section], self._parse_formula)
            for section in ("history", "order", "process_noise")
        )
        boundaries = self._parse_state_entries(
            "boundary", self.sections["boundary"], lambda entry: parse_boundary_conditions(entry, self._parse_formula)
        )
        space = parse_space(self.sections["space"], self.safe_names, boundaries)
        return EquationClass(history, orders, process_noise, space)

    def _parse_dose(self, number: int, entry: Any) -> Dosing:
        """Parse the [[doses]] entry with this 1-based `number`, and add the inputs and infusion term that it needs."""
        options = validate_options(entry if isinstance(entry, dict) else {}, entries.DOSE)
        entries.check_dose_options(options)
        require_among(str(options["state"]), self.equations, "a state")
        state = self.safe_names[str(options["state"])]
        rate, duration = options.get("rate"), options.get("duration")
        column = str(options["column"]) if "column" in options else None
        factor = self._parse_formula(options.get("factor", 1))
        amount = self._parse_formula(options.get("amount", 1))
        if sp.Tuple(factor, amount).has(TIME, *self.states):
            raise InputError("the amount may use numbers, parameters and inputs only.")

        def add_dose_input(base_name: str) -> str:
            name = self._register_name(base_name)
            self.dose_inputs[name] = Input(column or base_name, of_dose=number - 1)
            return name

        amount_input = infusion_input = None
        if "value" in options:
            amount = self._parse_formula(options["value"]) - sp.Symbol(state)
        elif column:
            amount_input = add_dose_input("last_dose")
            amount = sp.Symbol(amount_input)
        # Dose records may have a RATE or DUR column, which is not known until the table is read.
        if rate or duration or amount_input:
            infusion_input = add_dose_input("infusion")
            if not column and isinstance(rate, float) and amount.is_number and amount > 0:
                duration = float(amount) / rate
            if not column and not isinstance(duration, float):
                raise InputError("with `at`, give a duration that is a number, or a rate and an amount that are.")
            infusion_term = factor * (1 if column else amount) * sp.Symbol(infusion_input)
            self.infusion_terms[state] = self.infusion_terms.get(state, 0) + infusion_term
        times = options.get("at", [])
        return Dosing(
            state=state,
            at=tuple(times) if isinstance(times, list) else (times,),
            amount=factor * amount,
            column=column,
            rate=rate,
            duration=duration,
            compartment=options.get("cmt"),
            sampled_after=options.get("sampled") == "after",
            size=amount_input,
            infusion=infusion_input,
            administration=options.get("adm"),
            factor=factor,
        )
