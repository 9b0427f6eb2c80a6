"""The data of a search for a system, and one choice of the variables in which it is written."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import sympy as sp

from discover.search.candidates import Candidate
from discover.symbolic import priors
from discover.symbolic.grammar import Grammar
from discover.symbolic.pysr import SearchPlan
from discover.symbolic.system import TermSystem
from discover.symbolic.term_space import TermSpace
from discover.targets.flux_proposers import ReactionProposer, SystemProposer
from discover.targets.terms import TermTarget
from discover.trajectories.fitting import SystemFit
from discover.trajectories.guide import NetworkGuide
from discover.trajectories.hidden import HiddenState, add_hidden_states, build_null_system
from discover.trajectories.linearization import SystemLinearization
from discover.trajectories.mesh import MeshTrajectory
from discover.trajectories.observations import NonGaussianSeries
from dynamics.expressions import TIME
from dynamics.models.definition import Model
from dynamics.runtime.deadline import Deadline
from dynamics.runtime.progress import Progress
from dynamics.runtime.workers import WorkerPool
from pinn.solvers.state_space import FilterNoise

SystemCandidate = Candidate[TermSystem, SystemFit]
Spline = tuple[MeshTrajectory, FilterNoise]


@dataclass(frozen=True, eq=False)
class SystemData:
    """What all searches of one table share."""

    model: Model  # with every equation open
    full_spline: Spline  # through the whole table
    spline: Spline  # through the part that is searched
    non_gaussian: NonGaussianSeries | None
    grammar: Grammar
    plan: SearchPlan
    has_reactions: bool
    seed: int
    get_guide: Callable[[], NetworkGuide | None]
    deadline: Deadline
    progress: Progress
    workers: WorkerPool


class SystemVariables:
    """The measured states, the `hidden` ones, time and the inputs. `admits_time` overrides the grammar's "auto"."""

    def __init__(self, data: SystemData, hidden: Sequence[HiddenState] = (), admits_time: bool = False):
        self.data, self.hidden, self.admits_time = data, hidden, admits_time
        self.model = _add_hidden_equations(data.model, hidden)
        self.symbols = [*map(sp.Symbol, self.model.states), TIME, *map(sp.Symbol, self.model.inputs)]
        self.spline = add_hidden_states(*data.spline, hidden)
        self.state_count = len(self.model.states)
        self.null_system = build_null_system(hidden, self.state_count, len(self.symbols))

    @cached_property
    def proposer(self) -> SystemProposer:
        data, time_index = self.data, self.state_count
        space = self._build_space(self.admits_time or data.grammar.time == "always")
        if time_index not in space.variables and any(term.uses(time_index) for term, _ in space.extra_terms):
            space = self._build_space(True)
        plan = replace(data.plan, pysr=False) if self.hidden or self.admits_time else data.plan
        return (ReactionProposer if data.has_reactions else SystemProposer)(
            space,
            plan,
            data.workers,
            fixed_slots=self.spline[0].mesh.links,
            sinusoid_variables=[time_index] if time_index in space.variables else [],
        )

    def _build_space(self, has_time: bool) -> TermSpace:
        points, values = self.spline[0].points, self.data.spline[0].mesh.values
        variables = np.flatnonzero(np.nanmax(values, axis=0) > np.nanmin(values, axis=0)).tolist()
        for index in range(values.shape[1], len(points)):
            if np.ptp(points[index]) and (has_time or index != self.state_count):
                variables.append(index)
        sample_count = self.data.full_spline[0].mesh.sample_count
        return TermSpace(self.data.grammar, points, self.symbols, variables, self.state_count, sample_count)

    @cached_property
    def is_autonomous(self) -> bool:
        """Whether terms depend on nothing but the states and the settings of each run."""
        mesh = self.spline[0].mesh
        inputs_by_run = mesh.split_by_run(mesh.evaluate_exogenous(mesh.times)[1:].T)
        has_signal = any(np.ptp(inputs, axis=0).any() for inputs in inputs_by_run)
        return not has_signal and self.state_count not in self.proposer.space.variables

    def compute_extension_length(self, system: TermSystem) -> float:
        """Return the description length of the variables that the user did not give."""
        length = priors.HIDDEN_STATE * sum(not state.is_velocity for state in self.hidden)
        return length + (priors.TIME if self.admits_time and system.uses(self.state_count) else 0.0)


class SystemTargetBase(TermTarget[SystemFit]):
    """A target whose candidates the state-space solver fits."""

    def __init__(self, variables: SystemVariables):
        mesh = variables.spline[0].mesh
        super().__init__(variables.proposer, variables.data.deadline, mesh.sample_count, mesh.measurement_count)
        self.variables = variables
        self._linearized: tuple[SystemFit, SystemLinearization] | None = None

    def linearize(self, candidate: SystemCandidate) -> SystemLinearization:
        fit = candidate.fit
        if self._linearized is None or self._linearized[0] is not fit:
            self._linearized = (
                fit,
                SystemLinearization(fit.system, fit.trajectory, fit.noise, self.variables.is_autonomous),
            )
        return self._linearized[1]

    def compute_covariance(self, candidate: SystemCandidate) -> np.ndarray:
        return candidate.fit.covariance


def _add_hidden_equations(model: Model, hidden: Sequence[HiddenState]) -> Model:
    """Return the open model with these states after the measured ones. A velocity is named as in a model file."""
    symbols, equations = dict(model.symbols), dict(model.equations)
    for state in hidden:
        parent = model.states[state.parent]
        name, safe_name = (f"{symbols[parent]}'", f"{parent}_dot") if state.is_velocity else ("hidden", "hidden")
        while safe_name in symbols or name in symbols.values():
            name, safe_name = f"{name}_", f"{safe_name}_"
        symbols[safe_name], equations[safe_name] = name, sp.S.Zero
    return replace(model, symbols=symbols, equations=equations)
