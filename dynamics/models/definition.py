"""The model: equations as SymPy, and what is known about their parameters, starts and measurements.

Every name here is a safe identifier; `Model.symbols` leads back to the user's spelling.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import sympy as sp

from dynamics.expressions import TIME, substitute_values
from dynamics.models.bounds import clip_formula
from dynamics.models.forms import EquationClass
from dynamics.models.reactions import ReactionLaw
from dynamics.observation.specification import NoiseChoice

Role = Literal["model", "initial_state", "basis_coefficient", "noise", "random_effect_sd"]


@dataclass(frozen=True)
class NormalPrior:
    """A normal prior on a constant or, if `in_logs`, on its logarithm. `centre` is the median."""

    centre: float
    sd: float
    in_logs: bool


@dataclass(frozen=True)
class Unknown:
    """An unknown: a constant, or a curve in time if `varying`."""

    minimum: float = -math.inf
    maximum: float = math.inf
    varying: bool = False
    per_run: bool = False
    form: sp.Expr | None = None  # the user's own formula for the curve; its other symbols are constants to fit
    guess: float | None = None
    prior: NormalPrior | None = None
    of_reporting: bool = False  # part of a weekly factor, which by assumption no curve imitates
    random: bool = False  # each run draws its own value from a population
    in_logs: bool | None = None  # whether a search moves it by factors; None leaves that to its bounds
    role: Role = "model"  # the others are added by a solver, and are not reported
    log_density: sp.Expr | None = None  # a prior of any shape, as a formula of this constant


@dataclass(frozen=True)
class Observation:
    model_side: sp.Expr
    table_side: str  # a column, or a formula of columns


@dataclass(frozen=True)
class Input:
    column: str
    between: Literal["hold", "linear"] = "hold"
    of_dose: int | None = None  # the position of the dose whose amounts or rates it holds, in place of the column


@dataclass(frozen=True)
class InfusionChannel:
    """The names of three held inputs that describe one infusion at a time. It ends at start + factor * duration."""

    rate: str
    start: str
    duration: str


@dataclass(frozen=True)
class Dosing:
    state: str
    at: tuple[float | str, ...]  # times or dates
    amount: sp.Expr  # a dose that sets its state to a value has that value less the state
    column: str | None = None  # a dose at each row where this cell is neither blank nor zero
    rate: float | str | None = None  # a number or a column; where it is positive, the dose is an infusion
    duration: float | str | None = None
    compartment: float | None = None  # only the rows with this CMT
    sampled_after: bool = False  # whether rows at its time come after it
    size: str | None = None  # the input that holds the amounts of the column
    infusion: str | None = None  # the input that holds the sum of the rates, apart from those in `channels`
    administration: float | None = None  # only the rows with this ADM
    factor: sp.Expr = sp.S.One  # already included in `amount`
    channels: tuple[InfusionChannel, ...] = ()  # for infusions with a given rate, whose duration `factor` scales


@dataclass(frozen=True)
class Steady:
    """Which runs start from a steady state, and which are measured at one. Each is a number or a column."""

    start: float | str = 0.0
    end: float | str = 0.0
    inputs: Mapping[str, float | str] = field(default_factory=dict)  # while the start is being reached


@dataclass(frozen=True)
class Model:
    """First-order equations with known and unknown parameters. Build one with `load_model`."""

    source: str
    document: Mapping[str, Any]  # the model file as plain data; `load_model` rebuilds the model from it
    symbols: Mapping[str, str]  # safe identifier -> the user's name
    equations: Mapping[str, sp.Expr]  # state -> its slope, with named terms written out
    known: Mapping[str, sp.Expr] = field(default_factory=dict)  # numbers, or formulas in t
    parameters: Mapping[str, Unknown] = field(default_factory=dict)
    initial: Mapping[str, sp.Expr] = field(default_factory=dict)
    start_time: float | str | None = None  # a time or a date; None is each run's first row
    observe: Mapping[str, Observation] = field(default_factory=dict)  # by the model side as the user wrote it
    noise: Mapping[str, NoiseChoice] = field(default_factory=dict)  # by observation, or "all"
    inputs: Mapping[str, Input] = field(default_factory=dict)
    doses: tuple[Dosing, ...] = ()
    open_terms: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # varying parameter -> its arguments
    counters: tuple[str, ...] = ()  # states that start from zero again after every row
    curve_formulas: tuple[str, ...] = ()  # those of `known` that stand for varying parameters
    steady: Steady | None = None
    form: EquationClass | None = None  # None if the equations are ordinary
    reactions: tuple[ReactionLaw, ...] = ()  # their terms are already in `equations`

    @property
    def states(self) -> tuple[str, ...]:
        return tuple(self.equations)

    @property
    def varying(self) -> tuple[str, ...]:
        return tuple(name for name, parameter in self.parameters.items() if parameter.varying)

    @property
    def constants(self) -> tuple[str, ...]:
        return tuple(name for name, parameter in self.parameters.items() if not parameter.varying)

    @property
    def slopes(self) -> list[sp.Expr]:
        """The equations with the known parameters put in."""
        return [self.substitute_known(equation) for equation in self.equations.values()]

    @property
    def used(self) -> set[str]:
        """The names that bear on a prediction."""
        formulas = [*self.equations.values(), *self.initial.values(), *(dose.amount for dose in self.doses)]
        formulas += [seen.model_side for seen in self.observe.values()] + (self.form.formulas if self.form else [])
        return {symbol.name for symbol in sp.Tuple(*formulas).free_symbols}

    def get_noise_choice(self, series_name: str) -> NoiseChoice:
        """Return what the model file says of one series' noise."""
        return self.noise.get(series_name, self.noise.get("all", NoiseChoice()))

    def is_reset_dose(self, dose: int) -> bool:
        """Whether the amount of the dose at this position depends on the states."""
        return bool(self.doses[dose].amount.has(*map(sp.Symbol, self.states)))

    def get_user_name(self, key: str) -> str:
        """The user's spelling of a safe name, or of a per-run constant's `name[run]`."""
        safe, bracket, run = key.partition("[")
        return self.symbols.get(safe, safe) + bracket + run

    def substitute_known(self, formula: sp.Expr) -> sp.Expr:
        """`formula` with the known parameters put in."""
        return substitute_values(formula, {sp.Symbol(name): value for name, value in self.known.items()})

    @property
    def space_column(self) -> str | None:
        return self.form.space.column if self.form and self.form.space else None

    def with_forms_in_states(self, or_in_time: bool = False) -> Model:
        """Return the model with each form that depends on a state or an input substituted into the equations.

        With `or_in_time`, forms that depend on time alone are substituted too.
        """
        position = [self.form.space.name] if self.form and self.form.space else []
        model, variables = self, set(map(sp.Symbol, (*self.states, *self.inputs, *position)))
        for name, parameter in self.parameters.items():
            if parameter.form is not None and (or_in_time or parameter.form.free_symbols & variables):
                constants = sorted(map(str, self.substitute_known(parameter.form).free_symbols - variables - {TIME}))
                names = {old: f"{old}_{name}" if old in model.symbols else old for old in constants}
                form = parameter.form.xreplace({sp.Symbol(old): sp.Symbol(new) for old, new in names.items()})
                form = clip_formula(form, (parameter.minimum, parameter.maximum))
                model = model.with_formulas({name: form}, dict.fromkeys(names.values(), Unknown()))
        return model

    def with_formulas(self, formulas: Mapping[str, sp.Expr], constants: Mapping[str, Unknown]) -> Model:
        """The model in which some parameters follow formulas, whose `constants` are the new unknowns."""
        remaining = {name: parameter for name, parameter in self.parameters.items() if name not in formulas}
        added = {name: self.substitute_known(formula) for name, formula in formulas.items()}
        substitutions = {sp.Symbol(name): formula for name, formula in added.items()}
        # An earlier formula may hold one of these parameters, and `substitute_known` makes only one pass.
        known = {name: formula.xreplace(substitutions) for name, formula in self.known.items()}
        return replace(
            self,
            symbols={**{name: name for name in constants}, **self.symbols},
            known=known | added,
            parameters={**remaining, **constants},
            curve_formulas=tuple(dict.fromkeys([*self.curve_formulas, *formulas])),
            open_terms={name: arguments for name, arguments in self.open_terms.items() if name not in formulas},
        )
