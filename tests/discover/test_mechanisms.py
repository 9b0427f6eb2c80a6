"""Shared terms, reactions, and the kinds of table that kineticists have."""

import itertools

import numpy as np
import pandas as pd
import pytest
import sympy as sp
from scipy.integrate import odeint

import discover
import ratelaw
from discover.proposal.fluxes import list_reactions, split_reaction
from dynamics.errors import InputError


def simulate_runs(right_hand_side, names, initial_states, times, noise):
    rng, frames = np.random.default_rng(0), []
    for run, initial_state in enumerate(initial_states):
        states = odeint(lambda state, _: right_hand_side(*state), initial_state, times, rtol=1e-10, atol=1e-14)
        states += noise * rng.normal(size=states.shape)
        frames.append(pd.DataFrame(states, columns=list(names)).assign(t=times, run=run))
    return pd.concat(frames, ignore_index=True)


def simulate_association():
    def compute_derivatives(a, b, c, d):
        binding, conversion = 0.8 * a * b, 0.3 * c
        return -binding, -binding, binding - conversion, 2 * conversion

    initial_states = [[1, 1.5, 0, 0], [2, 0.5, 0, 1], [0, 1, 1, 0], [1, 0, 0.5, 0]]
    return simulate_runs(compute_derivatives, "ABCD", initial_states, np.linspace(0, 8, 16), 0.01)


def test_listed_reactions_are_distinct_and_split_into_their_complexes():
    fluxes = list(list_reactions(range(3), 4))
    directions = set()
    for flux in fluxes:
        reactants, products = split_reaction(flux, 3)
        assert reactants.total() <= 2 and products.total() <= 2
        changes = np.array([products[index] - reactants[index] for index in range(3)])
        assert flux.stoichiometry == tuple((index, change) for index, change in enumerate(changes) if change)
        directions.add((flux.term, tuple(changes / np.abs(changes).max())))
    assert len(directions) == len(fluxes)
    complexes = [
        np.bincount(c, minlength=3) for n in range(3) for c in itertools.combinations_with_replacement(range(3), n)
    ]
    expected = {(tuple(a), tuple((b - a) / np.abs(b - a).max())) for a, b in itertools.permutations(complexes, 2)}
    assert {(term.powers[:3], direction) for term, direction in directions} == expected


def test_mechanism_is_recovered_saved_and_exported(tmp_path):
    ratelaw.discover(simulate_association(), reactions=True, out=tmp_path)
    result = ratelaw.load(tmp_path)
    assert [(reaction.reaction, reaction.mark) for reaction in result.reactions] == [
        ("A + B -> C", "supported"),
        ("C -> D + D", "supported"),
    ]
    for reaction, expected in zip(result.reactions, (0.8, 0.3), strict=True):
        (constant,) = reaction.constants.values()
        assert abs(constant.value - expected) < 4 * constant.std_error < 0.05 * expected
    assert sp.expand(2 * result.equations["A"] + 2 * result.equations["C"] + result.equations["D"]) == 0
    assert result.export("sbml").count("<reaction ") == 2
    assert "C -> D + D" in (tmp_path / "report.html").read_text().replace("→", "->").replace("&gt;", ">")


def test_shared_terms_conserve_a_total_exactly():
    table = simulate_runs(
        lambda s, i, r: (-0.3 * s * i, 0.3 * s * i - 0.1 * i, 0.1 * i),
        "SIR",
        [[0.99, 0.01, 0]],
        np.arange(101.0),
        0.003,
    )
    discovery = discover.equations(table, search="builtin")
    assert sp.expand(sum(discovery.equations.values())) == 0
    constants = discovery.laws["I"].constants.values()
    assert sorted(constant.value for constant in constants) == pytest.approx([0.1, 0.3], rel=0.01)


def test_reaction_saturates_where_the_data_need_it():
    table = simulate_runs(
        lambda s, p: (-2 * s / (0.5 + s), 2 * s / (0.5 + s)),
        "SP",
        [[5, 0], [2, 1], [8, 0]],
        np.linspace(0, 5, 21),
        0.02,
    )
    (reaction,) = discover.equations(table, reactions=True).reactions
    assert reaction.reaction == "S -> P"
    assert [constant.value for constant in reaction.constants.values()] == pytest.approx([2, 0.5], rel=0.05)


def test_rates_five_decades_apart_are_recovered_from_log_spaced_rows():
    times = np.r_[0, np.geomspace(1e-4, 1e4, 40)]
    table = simulate_runs(lambda a, b, c: (-100 * a, 100 * a - 1e-3 * b, 1e-3 * b), "ABC", [[1, 0, 0]], times, 0.005)
    reactions = discover.equations(table, reactions=True).reactions
    rates = {reaction.reaction: constant.value for reaction in reactions for constant in reaction.constants.values()}
    assert rates == pytest.approx({"A -> B": 100, "B -> C": 1e-3}, rel=0.03)


@pytest.mark.parametrize("reactions", [False, True])
def test_per_run_setting_enters_arrhenius_law(reactions):
    def compute_rate(temperature):
        return 1e7 * np.exp(-5500 / temperature)

    rng, times = np.random.default_rng(0), np.linspace(0, 12, 16)
    runs = [
        {
            "t": times,
            "A": 2 * np.exp(-compute_rate(kelvin) * times) + 0.005 * rng.normal(size=16),
            "T": 0 * times + kelvin,
        }
        for kelvin in (285.0, 300.0, 310.0, 320.0, 330.0)
    ]
    discovery = discover.equations(runs, inputs=["T"], reactions=reactions, search="builtin")
    rate = -discovery.equations["A"].subs({discovery.symbols["A"]: 1, discovery.symbols["T"]: 315})
    assert float(rate) == pytest.approx(compute_rate(315), rel=0.05)


def test_reaction_rate_follows_arrhenius_law():
    times, rng, runs = np.linspace(0, 8, 25), np.random.default_rng(0), []
    for kelvin in (300, 312, 325, 340):
        a = np.exp(-0.5 * np.exp(-6000 * (1 / kelvin - 1 / 320)) * times)
        noise = rng.normal(0, 0.003, (2, len(times)))
        runs.append({"t": times, "A": a + noise[0], "B": 1 - a + noise[1], "T": np.full(len(times), kelvin)})
    (reaction,) = discover.equations(runs, inputs=["T"], reactions=True).reactions
    assert reaction.reaction == "A -> B"
    (exponential,) = reaction.rate.atoms(sp.exp)
    assert float(exponential.args[0] * sp.Symbol("T")) == pytest.approx(-6000, rel=0.01)


def test_equation_that_could_hide_a_reaction_is_not_supported():
    times, rng = np.linspace(0, 1, 20), np.random.default_rng(0)
    a = np.exp(-0.3 * times)
    table = {"t": times, "A": a + rng.normal(0, 0.004, 20), "B": 1 - a + rng.normal(0, 0.004, 20)}
    assert {law.mark for law in discover.equations(table, reactions=True).laws.values()} == {"ambiguous"}


def test_censored_values_are_upper_limits():
    times = np.linspace(0, 10, 70)
    values = 50 * np.exp(-0.6 * times) * (1 + 0.05 * np.random.default_rng(0).normal(size=70))
    table = pd.DataFrame({"t": times, "x": [f"{value:.4f}" if value > 1 else "<1" for value in values]})
    discovery = discover.equations(table, search="builtin")
    assert dict(discovery.equations["x"].as_coefficients_dict()) == pytest.approx({sp.Symbol("x"): -0.6}, rel=0.02)
    assert any("upper limits" in note for note in discovery.notes)


def test_small_counts_give_an_unbiased_law():
    times, rng = np.linspace(0, 10, 80), np.random.default_rng(0)
    runs = [{"t": times, "x": rng.poisson(initial_count * np.exp(-0.6 * times))} for initial_count in (30, 80)]
    discovery = discover.equations(runs, search="builtin")
    assert dict(discovery.equations["x"].as_coefficients_dict()) == pytest.approx({sp.Symbol("x"): -0.6}, rel=0.06)
    assert "x was fitted as counts." in discovery.notes


@pytest.mark.parametrize(
    ("offset", "options", "message"),
    [
        (-0.5, {}, "'B' is -0.5.* below zero"),
        (0.0, {"search": "pysr"}, "--reactions together with --search pysr"),
        (0.0, {"grammar": discover.Grammar(degree=3)}, "--reactions together with --degree"),
    ],
)
def test_invalid_mechanism_search_raises_input_error(offset, options, message):
    table = simulate_association()
    with pytest.raises(InputError, match=message):
        discover.equations(table.assign(B=table.B + offset), reactions=True, **options)
