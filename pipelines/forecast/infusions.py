"""Adapt a simulation to a changed `factor` of the infusions that have a given rate."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import sympy as sp

from dynamics.errors import InputError
from dynamics.expressions import substitute_values
from dynamics.results.infusions import add_overflow_terms, read_channel
from dynamics.results.record import Record
from dynamics.results.system import Infusion, System, SystemRun, Tabulated
from dynamics.simulation import Changes

_FACTOR_MARGIN = 1.001  # covers the perturbed members that give the band


def apply_infusion_factors(
    result: Record, system: System, run: SystemRun, changes: Changes, begin: float
) -> tuple[System, Changes]:
    """From `begin` on, infusions follow the changed factor, however many overlap. One that has ended stays ended."""
    for infusion in system.infusions:
        inputs = {**run.inputs, **changes.inputs}
        channels = [channel for channel in infusion.channels if inputs[channel.rate].values.any()]
        fitted_factor = _evaluate_factor(system, run, infusion, Changes(), run.start)
        factor = _evaluate_factor(system, run, infusion, changes, begin)
        if not channels or fitted_factor is None or factor == fitted_factor:
            continue
        if factor is None or factor < 0:
            state_name = result.get_user_name(infusion.state)
            raise InputError(
                f"The factor of the infusions into {state_name} scales their duration, since they "
                "have a given rate, so it must be a constant that is not negative. Set it to one number, or fit "
                "again with the infusions' duration in place of their rate."
            )
        rate_inputs = {}
        for channel in channels:
            times, rates, starts, durations = read_channel(channel, inputs)
            has_ended = (starts < begin) & (starts + fitted_factor * durations <= begin)
            is_switched_off = changes.formulas.get(channel.rate, sp.S.One).is_zero is True
            rate_inputs[channel.rate] = Tabulated(times, np.where(has_ended | is_switched_off, 0.0, rates), "hold")
        changes = replace(changes, inputs={**changes.inputs, **rate_inputs})
        system = add_overflow_terms(system, infusion, inputs | rate_inputs, _FACTOR_MARGIN * factor)
    return system, changes


def _evaluate_factor(
    system: System, run: SystemRun, infusion: Infusion, changes: Changes, begin: float
) -> float | None:
    """Return the factor under `changes`, or None unless it is one real number from `begin` on."""
    values = dict(zip(map(sp.Symbol, system.constants), run.values.tolist(), strict=False))
    for name, table in {**run.inputs, **changes.inputs}.items():
        first_value = float(table.signal.at(begin))
        if (table.values[table.times > begin] == first_value).all():
            values[sp.Symbol(name)] = first_value
    factor = substitute_values(system.substitute_known(infusion.factor, changes.formulas), values)
    return float(factor) if factor.is_number and factor.is_real else None
