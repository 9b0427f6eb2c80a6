"""One dimension of space, by finite volumes.

dx(F) in a cell is the difference of F between its faces, so whatever leaves one cell enters the next. Ghost cells
impose the boundary conditions. Time steps use a Rosenbrock method of order 2 (ROS2), with one banded LU each.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import sympy as sp

from dynamics.expressions import TIME, substitute_values
from dynamics.forms.equations import MIDDLE, STEP, Equations, Rows, average_jumps, build_nodes, sample_inputs
from dynamics.models.forms import DX, MIN_PROFILE_POINT_COUNT, count_spatial_derivatives
from dynamics.shooting.machine_code import Program, compile_program
from dynamics.shooting.stepping import call, kernel

_WIDTH = sp.Symbol("_width")
_FIRST_STATE = 5  # the slot of the first; after those of the stencil come the inputs and the constants
_GHOST_COUNT = 2  # at each end
_DIRICHLET, _NEUMANN, _EXTRAPOLATED, _PERIODIC = range(4)
_GAMMA = 1 - math.sqrt(0.5)  # damps the fastest modes entirely
_unsigned = np.uint64  # an index that Numba need not test for a sign


class _Plan(NamedTuple):
    nodes: np.ndarray
    inputs: np.ndarray  # (steps, 2, inputs)
    low: float
    width: float
    order: np.ndarray  # of the cells in the band. A periodic domain is folded, so that its ends are neighbours.
    kinds: np.ndarray  # (states, 2)
    stencil_radius: int
    is_driven: bool
    times: np.ndarray
    positions: np.ndarray  # of the rows, in cells from the first one's centre
    gains: np.ndarray  # (rows, states)


class FiniteVolumeSolver:
    """A solution holds the states, shaped (rows, states)."""

    is_filtered = False

    def __init__(self, equations: Equations):
        assert equations.form.space is not None
        self.equations, self.space, states = equations, equations.form.space, equations.states
        x = sp.Symbol(self.space.name)
        self.stencil_radius = math.ceil(count_spatial_derivatives(sp.Tuple(*equations.slopes.values())) / 2)
        offsets = range(-self.stencil_radius, self.stencil_radius + 1)
        cells = {
            (state, offset): sp.Symbol(f"_cell_{state}_{offset + _GHOST_COUNT}")
            for offset in offsets
            for state in states
        }
        centre_cells = {state: cells[state, 0] for state in states}

        def discretize(formula: sp.Expr, half_cells: int) -> sp.Expr:
            """Return `formula` at `half_cells` half widths to the right of a cell's centre."""
            names = {derivative: sp.Dummy() for derivative in _find_outer_derivatives(formula)}
            left, right = half_cells // 2, -(-half_cells // 2)
            values = {state: (cells[state, left] + cells[state, right]) / 2 for state in states}
            values[x] = x + half_cells * _WIDTH / 2
            for derivative, name in names.items():
                flux = derivative.args[0]
                values[name] = (discretize(flux, half_cells + 1) - discretize(flux, half_cells - 1)) / _WIDTH
            return substitute_values(
                average_jumps(formula.xreplace(names), [*states, *names.values()], x, x, _WIDTH), values
            )

        pairs = [self.space.edges.get(state.name) for state in states]
        self.kinds = np.full((len(states), 2), _PERIODIC if self.space.is_periodic else _EXTRAPOLATED)
        edges = [sp.S.Zero] * self.kinds.size
        for index, pair in enumerate(pairs):
            for side, edge in enumerate(pair or ()):
                self.kinds[index, side] = _DIRICHLET if edge.kind == "value" else _NEUMANN
                edges[2 * index + side] = substitute_values(average_jumps(edge.formula, states), centre_cells)
        self.rhs = tuple(average_jumps(discretize(rhs, 0), list(cells.values())) for rhs in equations.slopes.values())
        self.edges = tuple(edges)
        self.initial_states = tuple(average_jumps(value, states, x, x, _WIDTH) for value in equations.initial_states)
        self.is_driven = bool(equations.inputs) or sp.Tuple(*self.rhs, *edges).has(TIME)
        self.slots = (TIME, MIDDLE, STEP, _WIDTH, x, *cells.values())
        self.slots += tuple(map(sp.Symbol, (*equations.inputs, *equations.constants)))

    def prepare_run(self, rows: Rows) -> FiniteVolumeRun:
        equations, form, (low, high) = self.equations, self.equations.form, self.space.ends
        stencil = range(_FIRST_STATE, _FIRST_STATE + len(self.kinds) * (2 * self.stencil_radius + 1))
        moving = frozenset([_FIRST_STATE - 1, *stencil])
        programs = (
            compile_program(self.rhs, self.slots, stencil, moving),
            *(compile_program(formulas, self.slots, range(0), moving) for formulas in (self.rhs, self.edges)),
            compile_program(self.initial_states, self.slots, range(0)),
        )
        times, counts = np.unique(rows.times, return_counts=True)
        profiles = times[counts >= MIN_PROFILE_POINT_COUNT]
        gains = np.outer(
            rows.compute_nudging_gains(form.pull) * np.isin(rows.times, profiles), np.ones(len(self.kinds))
        )
        gains[rows.times == rows.start] = [name not in equations.initial for name in equations.slopes]
        schedule = rows.to_schedule(equations)
        # Short first steps damp the fast modes of a rough initial profile.
        stops, plans = np.r_[profiles, rows.start + form.step / 2.0 ** np.arange(1, 3)], []
        for halvings in range(form.halvings, max(form.halvings - 2, -1), -1):
            nodes, cells = build_nodes(schedule, stops, form.step, halvings), np.arange(self.space.cells * 2**halvings)
            order = np.minimum(2 * cells, 2 * (len(cells) - cells) - 1) if self.space.is_periodic else cells
            width = (high - low) / len(cells)
            positions = (rows.positions.clip(low, high) - low) / width - 0.5
            parts = self.kinds, self.stencil_radius, self.is_driven, rows.times, positions, gains
            plans.append(_Plan(nodes, sample_inputs(rows.inputs, nodes), low, width, order, *parts))
        observables = [*equations.observables]
        series = [observables.index(state) if state in observables else len(observables) for state in equations.states]
        return FiniteVolumeRun(programs, plans, rows.data, series, stencil.stop + len(equations.inputs))


def _find_outer_derivatives(formula: sp.Expr) -> set[sp.Expr]:
    return {formula} if isinstance(formula, DX) else set().union(*map(_find_outer_derivatives, formula.args))


class FiniteVolumeRun:
    """One run, which a call integrates under given constants, with Richardson extrapolation from two grids."""

    def __init__(
        self,
        programs: tuple[Program, ...],
        plans: list[_Plan],
        data: np.ndarray,
        series: list[int],
        first_constant: int,
    ):
        """`series` gives each state's column of `data`, or the column count if it is not measured."""
        self.programs = programs
        self.plans = plans
        self.data = data
        self.series = series
        self.first_constant = first_constant
        self.nodes = plans[-1].nodes  # of the coarser grid
        self.work = sum(len(plan.nodes) * len(plan.order) for plan in plans) // 3

    def __call__(self, constants: np.ndarray, data: np.ndarray | None = None) -> np.ndarray:
        slots = np.zeros((len(self.programs), max(program.slots for program in self.programs)))
        slots[:, self.first_constant : self.first_constant + len(constants)] = constants
        data = np.c_[self.data if data is None else data, np.full(len(self.data), np.nan)]
        data, solutions = np.ascontiguousarray(data[:, self.series]), []
        for plan in self.plans:
            solutions.append(np.full(data.shape, np.nan))
            _integrate_field(self.programs, plan, slots, data, solutions[-1])
        return np.asarray(solutions[0] + (solutions[0] - solutions[-1]) / 3)


@kernel
def _fill_ghost_cells(edges: Program, plan: _Plan, slots: np.ndarray, results: np.ndarray, field: np.ndarray) -> None:
    """Fill the ghost cells of `field` from the boundary conditions."""
    cell_count, state_count = len(plan.order), field.shape[1]
    call(edges.prepare, slots, results)
    for side in range(2):
        last, outward = _GHOST_COUNT + side * (cell_count - 1), 2 * side - 1
        slots[_FIRST_STATE - 1] = plan.low + side * cell_count * plan.width
        for state in range(state_count):
            slots[_FIRST_STATE + plan.stencil_radius * state_count + state] = (
                1.5 * field[last, state] - 0.5 * field[last - outward, state]
            )
        call(edges.run, slots, results)
        for state in range(state_count):
            kind, boundary_value = plan.kinds[state, side], results[2 * state + side]
            if kind == _EXTRAPOLATED:
                boundary_value = outward * (field[last, state] - field[last - outward, state]) / plan.width
            for distance in range(1, _GHOST_COUNT + 1):
                mirrored = field[last - outward * (distance - 1), state]
                if kind == _PERIODIC:
                    value = field[last + outward * (distance - cell_count), state]
                elif kind == _DIRICHLET:
                    value = 2 * boundary_value - mirrored
                else:
                    value = mirrored + outward * (2 * distance - 1) * plan.width * boundary_value
                field[last + outward * distance, state] = value


@kernel
def _evaluate_rhs(
    program: Program,
    plan: _Plan,
    slots: np.ndarray,
    results: np.ndarray,
    field: np.ndarray,
    out: np.ndarray,
    band: np.ndarray,
    scale: float,
) -> None:
    """Fill `out` with the right-hand side, and subtract `scale` times the program's Jacobian, if any, from `band`."""
    order, kinds, radius, rows, columns = plan.order, plan.kinds, plan.stencil_radius, program.rows, program.columns
    cell_count, state_count, bandwidth, flat = len(order), field.shape[1], band.shape[1] // 2, field.reshape(field.size)
    offsets, others = np.zeros(len(rows), np.int64), np.zeros(len(rows), np.int64)
    for entry in range(len(rows)):
        offsets[entry] = (columns[entry] - _FIRST_STATE) // state_count - radius
        others[entry] = (columns[entry] - _FIRST_STATE) % state_count
    call(program.prepare, slots, results)
    for cell in range(cell_count):
        slots[_FIRST_STATE - 1] = plan.low + (cell + 0.5) * plan.width
        for index in range((2 * radius + 1) * state_count):
            slots[_FIRST_STATE + index] = flat[_unsigned((cell + _GHOST_COUNT - radius) * state_count + index)]
        call(program.run, slots, results)
        for state in range(state_count):
            out[_unsigned(order[cell] * state_count + state)] = results[state]
        for entry in range(len(rows)):
            neighbour, derivative = cell + offsets[entry], scale * results[_unsigned(state_count + entry)]
            row = order[cell] * state_count + rows[entry]
            if not 0 <= neighbour < cell_count:
                kind = kinds[others[entry], int(neighbour > 0)]
                neighbour = (neighbour if kind == _PERIODIC else -1 - neighbour) % cell_count
                derivative = -derivative if kind == _DIRICHLET else derivative
            if abs(derivative) < 1e300:
                column = order[_unsigned(neighbour)] * state_count + others[entry]
                band[_unsigned(row), _unsigned(bandwidth + column - row)] -= derivative


@kernel
def _factorize_band(band: np.ndarray) -> None:
    """Add the identity, and factorise in place. The diagonal is left inverted."""
    size, bandwidth, last = len(band), band.shape[1] // 2, 0.0
    if bandwidth == 1:  # the usual band, twice as fast with the last row's result kept in a register
        for row in range(size):
            band[row, 1] = 1 / (1 + band[row, 1] - band[row, 0] * last)
            last = band[row, 2] * band[row, 1]
        for row in range(1, size):
            band[row, 0] *= band[row - 1, 1]
        return
    for row in range(size):
        band[row, bandwidth] = pivot = 1 / (1 + band[row, bandwidth])
        for below in range(1, min(bandwidth, size - 1 - row) + 1):
            target, offset = _unsigned(row + below), bandwidth - below
            band[target, _unsigned(offset)] = multiplier = band[target, _unsigned(offset)] * pivot
            for right in range(1, bandwidth + 1):
                band[target, _unsigned(offset + right)] -= multiplier * band[row, _unsigned(bandwidth + right)]


@kernel
def _solve_band(band: np.ndarray, rhs: np.ndarray) -> None:
    size, bandwidth, value = len(band), band.shape[1] // 2, 0.0
    if bandwidth == 1:
        for row in range(size):
            rhs[row] = value = rhs[row] - band[row, 0] * value
        for row in range(size - 1, -1, -1):
            rhs[row] = value = rhs[row] * band[row, 1] - band[row, 2] * band[row, 1] * value
        return
    for row in range(size):
        value = rhs[row]
        for left in range(min(bandwidth, row), 0, -1):
            value -= band[row, _unsigned(bandwidth - left)] * rhs[_unsigned(row - left)]
        rhs[row] = value
    for row in range(size - 1, -1, -1):
        value = rhs[row]
        for right in range(min(bandwidth, size - 1 - row), 0, -1):
            value -= band[_unsigned(row), _unsigned(bandwidth + right)] * rhs[_unsigned(row + right)]
        rhs[row] = value * band[row, bandwidth]


@kernel
def _interpolate_field(field: np.ndarray, position: float, state: int) -> float:
    """Return `state` at `position`, in cells, by the cubic through the four nearest cells."""
    cell = math.floor(position)
    fraction, cell = position - cell, cell + _GHOST_COUNT
    outer = (fraction + 1) * field[cell + 2, state] - (fraction - 2) * field[cell - 1, state]
    inner = (fraction - 1) * field[cell, state] - fraction * field[cell + 1, state]
    return float(fraction * (fraction - 1) * outer / 6 + (fraction + 1) * (fraction - 2) * inner / 2)


@kernel
def _shift_field(field: np.ndarray, state: int, positions: np.ndarray, shifts: np.ndarray) -> None:
    """Add the `shifts` that are not NaN, interpolated linearly between their `positions` and constant beyond."""
    cell, cell_count, position, shift = 0, len(field) - 2 * _GHOST_COUNT, -np.inf, 0.0
    for row in range(len(positions)):
        if abs(shifts[row]) < np.inf:
            while cell < min(positions[row], cell_count):
                field[cell + _GHOST_COUNT, state] += shifts[row] + (shift - shifts[row]) * (
                    (positions[row] - cell) / (positions[row] - position)
                )
                cell += 1
            position, shift = positions[row], shifts[row]
    for remaining_cell in range(cell, cell_count):
        field[remaining_cell + _GHOST_COUNT, state] += shift


@kernel
def _integrate_field(
    programs: tuple[Program, ...], plan: _Plan, slots: np.ndarray, data: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` (rows, states), up to any failure. Each program has its own row of `slots`."""
    nodes, inputs, order = plan.nodes, plan.inputs, plan.order
    times, positions, gains = plan.times, plan.positions, plan.gains
    cell_count, state_count, edges = len(order), data.shape[1], programs[2]
    size = cell_count * state_count
    bandwidth = (plan.stencil_radius * (2 if plan.kinds[0, 0] == _PERIODIC else 1) + 1) * state_count - 1
    first_input = _FIRST_STATE + (2 * plan.stencil_radius + 1) * state_count
    results = np.zeros(2 * state_count + len(programs[0].rows))
    field = np.zeros((cell_count + 2 * _GHOST_COUNT, state_count))
    trial = np.zeros((cell_count + 2 * _GHOST_COUNT, state_count))
    band = np.zeros((size, 2 * bandwidth + 1))
    first_stage = np.zeros(size)
    second_stage = np.zeros(size)
    time_derivative = np.zeros(size)
    shifts, row = np.zeros(len(times)), 0
    for node in range(-1, len(nodes) - 1):  # the first iteration only initialises the field
        time, step = nodes[max(node, 0)], nodes[max(node, 0) + 1] - nodes[max(node, 0)]
        for stage in range(1 if node < 0 else 3):
            for program in range(len(slots)):
                slots[program, 0], slots[program, 1] = time + step * min(stage, 1), time + step / 2
                slots[program, 2], slots[program, 3] = step, plan.width
                for index in range(inputs.shape[2]):
                    slots[program, first_input + index] = inputs[max(node, 0), min(stage, 1), index]
            if node < 0:
                _evaluate_rhs(programs[3], plan, slots[3], results, field, first_stage, band, 0.0)
            elif stage == 0:
                _fill_ghost_cells(edges, plan, slots[2], results, field)
                band.fill(0.0)
                _evaluate_rhs(programs[0], plan, slots[0], results, field, first_stage, band, _GAMMA * step)
                _factorize_band(band)
            elif stage == 2 or plan.is_driven:
                if stage == 2:
                    _solve_band(band, first_stage)
                for cell in range(cell_count):
                    for state in range(state_count):
                        increment = step * first_stage[_unsigned(order[cell] * state_count + state)] * (stage - 1)
                        trial[cell + _GHOST_COUNT, state] = field[cell + _GHOST_COUNT, state] + increment
                _fill_ghost_cells(edges, plan, slots[2], results, trial)
                _evaluate_rhs(programs[1], plan, slots[1], results, trial, second_stage, band, 0.0)
                for index in range(size):
                    if stage == 1:  # the partial derivative of the right-hand side by the time
                        time_derivative[index] = _GAMMA * (second_stage[index] - first_stage[index])
                        first_stage[index] += time_derivative[index]
                    else:
                        second_stage[index] -= 2 * first_stage[index] + time_derivative[index]
        if node >= 0:
            _solve_band(band, second_stage)
        for cell in range(cell_count):
            for state in range(state_count):
                element = _unsigned(order[cell] * state_count + state)
                if node < 0:
                    increment = first_stage[element]
                else:
                    increment = step * (1.5 * first_stage[element] + 0.5 * second_stage[element])
                trial[cell + _GHOST_COUNT, state] = field[cell + _GHOST_COUNT, state] + increment
                if not abs(increment) < 1e150:
                    return
        field, trial, begin = trial, field, row
        _fill_ghost_cells(edges, plan, slots[2], results, field)
        while row < len(times) and times[row] <= nodes[node + 1]:
            row += 1
        for state in range(state_count):
            for index in range(begin, row):
                out[index, state] = _interpolate_field(field, positions[index], state)
                previous_weight = (nodes[node + 1] - times[index]) / step
                if previous_weight > 0:
                    out[index, state] += previous_weight * (
                        _interpolate_field(trial, positions[index], state) - out[index, state]
                    )
                residual = data[index, state] - (out[index, state] if node >= 0 else 0.0)
                shifts[index] = gains[index, state] * residual if gains[index, state] else np.nan
            if row > begin and gains[row - 1, state]:
                _shift_field(field, state, positions[begin:row], shifts[begin:row])
                _fill_ghost_cells(edges, plan, slots[2], results, field)
                if node < 0:
                    for index in range(begin, row):
                        out[index, state] = _interpolate_field(field, positions[index], state)
