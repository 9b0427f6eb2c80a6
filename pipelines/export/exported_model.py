"""The model of one run with its numerical values, under identifiers that are valid in every export format."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import sympy as sp

from dynamics.errors import InputError
from dynamics.expressions import TIME, make_safe_names, substitute_values
from dynamics.models.breakpoints import find_switch_times
from dynamics.models.reactions import ReactionLaw
from dynamics.results.record import Record
from dynamics.results.system import Dose, System, SystemRun, Tabulated
from pipelines.text.findings import get_identifier
from pipelines.text.typesetting import get_letter_name

# Identifiers that the generated files define themselves.
_RESERVED_IDENTIFIERS = (
    "np",
    "torch",
    "sympy",
    "state",
    "self",
    "TABLES",
    "CONSTANTS",
    "vessel",
    "lookup",
    "number",
    "EQUATIONS",
    "times",
    "start",
    "START",
    "DOSES",
)


@dataclass(frozen=True)
class ExportedModel:
    """An ODE system, whose `formulas` are right-hand sides and whose `variables` are states.

    A distilled formula has no `initial_values`, and its `variables` are its inputs.
    """

    formulas: dict[str, sp.Expr]
    variables: tuple[str, ...]
    constants: dict[str, float]
    definitions: dict[str, sp.Expr] = field(default_factory=dict)  # each uses only those before it
    observables: dict[str, sp.Expr] = field(default_factory=dict)  # measured quantities that are not states
    tables: dict[str, Tabulated] = field(default_factory=dict)  # inputs, and curves that have no formula
    initial_values: tuple[float, ...] = ()  # after any dose at the start time
    initial_formulas: dict[str, sp.Expr] = field(default_factory=dict)  # `initial_values` in terms of `constants`
    time_span: tuple[float, float] = (0.0, 0.0)
    doses: tuple[Dose, ...] = ()  # after the start time
    origin: str | None = None  # the date of t = 0
    user_names: dict[str, str] = field(default_factory=dict)  # by identifier
    reactions: tuple[ReactionLaw, ...] = ()  # each rate is the symbol of a definition or a constant in `formulas`

    def expand_formulas(self) -> dict[str, sp.Expr]:
        """Return `formulas` with the definitions and constants substituted, under the user's names."""
        symbols = {sp.Symbol(identifier): sp.Symbol(name) for identifier, name in self.user_names.items()}
        for identifier in self.tables:
            symbols[sp.Symbol(identifier)] = sp.Function(self.user_names[identifier])(TIME)
        return {
            self.user_names[identifier]: substitute_values(self._substitute_values(formula), symbols)
            for identifier, formula in self.formulas.items()
        }

    @property
    def breakpoints(self) -> list[float]:
        """The times after the start time that a solver must not step over."""
        input_breaks = [table.signal.breaks for table in self.tables.values() if table.between != "smooth"]
        switch_times = find_switch_times(map(self._substitute_values, self.formulas.values()))
        times = np.unique(np.concatenate([*input_breaks, switch_times, [dose.time for dose in self.doses]]))
        return times[times > self.time_span[0]].tolist()

    @property
    def switch_arguments(self) -> list[sp.Expr]:
        """The arguments of step and sign that depend on the time and on constants or inputs, but on no state."""
        formulas = self.substitute_definitions(sp.Tuple(*self.formulas.values()))
        arguments = sorted({step.args[0] for step in formulas.atoms(sp.Heaviside, sp.sign)}, key=sp.default_sort_key)
        states = [sp.Symbol(name) for name in self.variables]
        return [argument for argument in arguments if argument.free_symbols > {TIME} and not argument.has(*states)]

    @property
    def dose_totals(self) -> dict[float, dict[str, sp.Expr]]:
        """The total dose by time and state. All amounts at one time use the states from before that time."""
        return _sum_doses(self.doses)

    def substitute_definitions(self, formula: sp.Expr) -> sp.Expr:
        for name, definition in reversed(self.definitions.items()):
            formula = substitute_values(formula, {sp.Symbol(name): definition})
        return formula

    def _substitute_values(self, formula: sp.Expr) -> sp.Expr:
        """Substitute the definitions, and then the values of the constants."""
        formula = self.substitute_definitions(formula)
        for name, value in self.constants.items():
            formula = substitute_values(formula, {sp.Symbol(name): value})
        return formula


def build_exported_model(
    result: Record, run_name: str | None = None, reactions: tuple[ReactionLaw, ...] = ()
) -> ExportedModel:
    """Return the model of the run `run_name`, by default the first. `reactions` are from `extract_reaction_rates`."""
    model = _build_formula_model(result) if result.kind == "distil" else _build_ode_model(result, run_name)
    return _sanitize_identifiers(replace(model, reactions=reactions), result)


def _build_formula_model(result: Record) -> ExportedModel:
    ((target, evidence),) = result.evidence.items()
    used_identifiers = {symbol.name for symbol in result.equations[target].free_symbols}
    return ExportedModel(
        formulas={get_identifier(result, target): evidence.template},
        variables=tuple(identifier for identifier in result.symbols if identifier in used_identifiers),
        constants={name: constant.value or 0.0 for name, constant in evidence.constants.items()},
    )


def _build_ode_model(result: Record, run_name: str | None) -> ExportedModel:
    system, run = result.select_run(run_name)
    if system.form:
        raise InputError(
            f"This export holds only ordinary equations, and the model has {system.form.name}. "
            "Export it as latex, or take its solution from: ratelaw simulate"
        )
    fitted_values = system.split_values(run.values)[0]
    fixed_constants = {name: float(formula) for name, formula in system.known.items() if formula.is_number}
    constants = dict(zip(system.constants, fitted_values.tolist(), strict=True)) | fixed_constants
    constant_values = {sp.Symbol(name): value for name, value in constants.items()}
    initial_formulas = _build_initial_formulas(system, run, constant_values)
    return ExportedModel(
        formulas=system.slopes,
        variables=tuple(system.slopes),
        constants=constants,
        definitions={name: formula for name, formula in system.known.items() if name not in fixed_constants},
        observables={
            name: formula
            for name, formula in system.observed.items()
            if not (formula.is_Symbol or system.is_counted(name))
        },
        tables={**system.curves, **run.inputs},
        initial_values=tuple(_evaluate_formula(formula, constant_values) for formula in initial_formulas.values()),
        initial_formulas=initial_formulas,
        time_span=(run.start, run.end),
        doses=tuple(sorted((dose for dose in system.doses if dose.time > run.start), key=lambda dose: dose.time)),
        origin=result.data.origin,
    )


def _build_initial_formulas(
    system: System, run: SystemRun, constant_values: Mapping[sp.Symbol, float]
) -> dict[str, sp.Expr]:
    """Return each state after the doses at the start time, as a formula of the constants."""
    tables = {**system.curves, **run.inputs}
    start_values = {sp.Symbol(name): float(table.signal.at(run.start)) for name, table in tables.items()}
    start_values[TIME] = run.start
    constant_symbols = {symbol.name: symbol for symbol in constant_values}

    def expand_at_start(formula: sp.Expr) -> sp.Expr:
        return substitute_values(system.substitute_known(formula, constant_symbols), start_values)

    start_doses = _sum_doses(system.doses).get(run.start, {})
    amounts = {sp.Symbol(name): expand_at_start(start_doses.get(name, sp.S.Zero)) for name in system.slopes}
    state_values = dict(zip(amounts, system.split_values(run.values)[1].tolist(), strict=True))
    if not system.find_start_resets(run):
        state_values = {
            state: value - _evaluate_formula(amounts[state], {**constant_values, **state_values})
            for state, value in state_values.items()
        }
    pre_dose: dict[sp.Symbol, sp.Expr] = {state: sp.Float(value) for state, value in state_values.items()}
    formulas = {sp.Symbol(name): expand_at_start(formula) for name, formula in system.initial.items()}
    for _ in formulas:  # each pass resolves one more level of the formulas that use other states
        updated = pre_dose | {state: substitute_values(formula, pre_dose) for state, formula in formulas.items()}
        if updated == pre_dose:
            break
        pre_dose = updated
    return {state.name: substitute_values(state + amount, pre_dose) for state, amount in amounts.items()}


def _sum_doses(doses: Iterable[Dose]) -> dict[float, dict[str, sp.Expr]]:
    """Return the total amount by time and state."""
    totals: dict[float, dict[str, sp.Expr]] = {}
    for dose in doses:
        amounts = totals.setdefault(dose.time, {})
        amounts[dose.state] = amounts.get(dose.state, sp.S.Zero) + dose.amount
    return totals


def _evaluate_formula(formula: sp.Expr, values: Mapping[sp.Symbol, float]) -> float:
    """Return the value of `formula`, or NaN if that is not a real number."""
    value = substitute_values(formula, values)
    return float(value) if value.is_number and value.is_real else np.nan


def _assign_identifiers(names: Collection[str]) -> dict[str, str]:
    """Return a distinct ASCII identifier, as SBML requires, for each name. A loaded name may be arbitrary text."""
    identifiers: dict[str, str] = {}
    # ASCII names are assigned first, or the keyword `beta=` could set β in a model that has both.
    for name in sorted(names, key=lambda name: not name.isascii()):
        ascii_name = re.sub(r"[^\x00-\x7f]", _convert_letter_to_ascii, unicodedata.normalize("NFKD", name))
        ascii_name = re.sub(r"\W", "", ascii_name)
        identifier = TIME.name if name == TIME.name else make_safe_names([ascii_name])[ascii_name]
        while identifier in (*_RESERVED_IDENTIFIERS, *identifiers.values()):
            identifier += "_"
        identifiers[name] = identifier
    return {name: identifiers[name] for name in names}


def _convert_letter_to_ascii(match: re.Match[str]) -> str:
    return "" if unicodedata.combining(match[0]) else get_letter_name(match[0]).replace("sharp s", "ss")


def _sanitize_identifiers(model: ExportedModel, result: Record) -> ExportedModel:
    """Rename everything that `model` defines. Raise InputError for an undefined symbol or a non-finite value."""
    names = dict.fromkeys([*model.formulas, *model.variables, *model.constants, *model.definitions, *model.tables])
    identifiers = _assign_identifiers(names)
    symbols = {sp.Symbol(name): sp.Symbol(identifier) for name, identifier in identifiers.items()}

    def rename_symbols(formula: sp.Expr) -> sp.Expr:
        if undefined := formula.free_symbols - {TIME, *symbols}:
            raise InputError(f"This result is damaged: it does not define {undefined.pop().name!r}.")
        return substitute_values(formula, symbols)

    def rename_formulas(formulas: Mapping[str, sp.Expr]) -> dict[str, sp.Expr]:
        return {identifiers[name]: rename_symbols(formula) for name, formula in formulas.items()}

    def rename_species(side: Mapping[str, int]) -> dict[str, int]:
        return {identifiers[name]: coefficient for name, coefficient in side.items()}

    if not np.isfinite([*model.constants.values(), *model.initial_values]).all():
        raise InputError("This result has a constant or a start that is not a finite number.")
    return replace(
        model,
        user_names={identifier: result.symbols.get(name, name) for name, identifier in identifiers.items()},
        formulas=rename_formulas(model.formulas),
        variables=tuple(identifiers[name] for name in model.variables),
        constants={identifiers[name]: value for name, value in model.constants.items()},
        definitions=rename_formulas(model.definitions),
        initial_formulas=rename_formulas(model.initial_formulas),
        observables={name: rename_symbols(formula) for name, formula in model.observables.items()},
        tables={identifiers[name]: table for name, table in model.tables.items()},
        doses=tuple(Dose(identifiers[dose.state], dose.time, rename_symbols(dose.amount)) for dose in model.doses),
        reactions=tuple(
            ReactionLaw(rename_species(law.reactants), rename_species(law.products), rename_symbols(law.rate))
            for law in model.reactions
        ),
    )
