import math

import pytest
import sympy as sp
from hypothesis import given, settings
from hypothesis import strategies as st

from dynamics.errors import InputError
from dynamics.models.file import load_model
from dynamics.models.reactions import parse_reaction
from dynamics.results.record import format_reaction

A, B, C, D, S, k, k1, kf, kr, K, V = sp.symbols("A B C D S k k1 kf kr K V")
NAMES = [
    "A",
    "B",
    "H2O",
    "e2",
    "λ",
    "NAD+",
    "OH-",
    "Fe++",
    "E.S",
    "Ca(OH)2",
    "3PG",
    "Glucose 6-P",
    "0",
    "a -> b",
    "x+y",
]
SIDES = st.dictionaries(st.sampled_from(NAMES), st.integers(1, 5), max_size=3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A + B -> C", ({"A": 1, "B": 1}, {"C": 1}, False)),
        ("A+B->C", ({"A": 1, "B": 1}, {"C": 1}, False)),
        ("2 A => 3B", ({"A": 2}, {"B": 3}, False)),
        ("A + A + 2*A --> B", ({"A": 4}, {"B": 1}, False)),
        ("∅ → A", ({}, {"A": 1}, False)),
        ("A -> 0", ({"A": 1}, {}, False)),
        ("A ->", ({"A": 1}, {}, False)),
        ("A <- B", ({"B": 1}, {"A": 1}, False)),
        ("E + S ⇌ ES", ({"E": 1, "S": 1}, {"ES": 1}, True)),
        ("H+ + OH- <=> H2O", ({"H+": 1, "OH-": 1}, {"H2O": 1}, True)),
        ("2`3-PG` <-> `a + b`", ({"3-PG": 2}, {"a + b": 1}, True)),
    ],
)
def test_notation_is_parsed(text, expected):
    assert parse_reaction(text) == expected


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(SIDES, SIDES)
def test_formatted_reaction_loads_with_its_stoichiometry_and_mass_action_rate(reactants, products):
    if reactants == products:
        return
    text = format_reaction(reactants, products)
    assert parse_reaction(text) == (reactants, products, False)
    model = load_model({"reactions": {text: "k"}})
    symbols = {name: sp.Symbol(identifier) for identifier, name in model.symbols.items()}
    rate = k * math.prod(symbols[name] ** count for name, count in reactants.items())
    assert model.equations == {
        symbols[name].name: (products.get(name, 0) - reactants.get(name, 0)) * rate for name in reactants | products
    }


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"AB+ `02.-<>*(²∅'t\n", " -> ", " <=> ", " + "]), max_size=9).map("".join))
def test_arbitrary_key_loads_or_raises_input_error(text):
    try:
        (reaction,) = load_model({"reactions": {text: {"rate": 1}}}).reactions
    except InputError:
        return
    sides = reaction.reactants, reaction.products
    assert parse_reaction(format_reaction(*sides))[:2] == sides


def test_reactions_are_added_to_equations():
    reactions = {"A + B -> C": "k1", "C <-> D": ["kf", "kr"], "S -> 2 A": {"rate": "V*S/(K + S)"}, "0 -> B": 2}
    model = load_model({"equations": {"D": "-D"}, "reactions": reactions, "parameters": {"V": {}, "K": 3}})
    assert model.equations == {
        "D": -D + kf * C - kr * D,
        "A": -k1 * A * B + 2 * V * S / (K + S),
        "B": 2 - k1 * A * B,
        "C": k1 * A * B - kf * C + kr * D,
        "S": -V * S / (K + S),
    }
    assert model.parameters["V"].minimum == -math.inf


@pytest.mark.parametrize(
    ("parameters", "minimum"), [({}, 0), ({"k": {"varying": True}}, 0), ({"k": {"min": -math.inf}}, -math.inf)]
)
def test_rate_constant_is_non_negative_by_default(parameters, minimum):
    assert load_model({"reactions": {"A -> B": "k"}, "parameters": parameters}).parameters["k"].minimum == minimum


def test_species_given_by_input_or_term_has_no_equation():
    model = load_model({"reactions": {"A + B + C -> D": "k"}, "inputs": {"B": "b"}, "terms": {"C": 2}})
    assert model.equations == {"A": -2 * k * A * B, "D": 2 * k * A * B}


def test_open_rate_is_one_term_in_all_equations():
    model = load_model({"reactions": {"A -> 2 B": {"rate": "unknown(A)"}}})
    assert model.open_terms == {"unknown_rate": ("A",)}
    assert model.equations["B"] == -2 * model.equations["A"]


def test_rate_constant_may_have_reactants_in_its_denominator():
    model = load_model({"reactions": {"A + B -> 2 B": "k/(A + B)"}, "parameters": {"k": {}}})
    assert model.equations["B"] == k * A * B / (A + B)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("A = B", "k", "there is no arrow"),
        ("A -> B -> C", "k", "each step as an entry"),
        ("A B -> C", "k", "backticks"),
        ("A + -> C", "k", "not a sum of species"),
        ("0.5 A -> B", "k", "must be an integer"),
        ("0 A -> B", "k", "must be an integer"),
        ("A -> A", "k", "no species changes"),
        ("A <-> B", "k", "two rate constants"),
        ("A -> B", ["k", "k"], "write <->"),
        ("A -> B", True, "the rate constant must be"),
        ("A -> B", -1, "is negative"),
        ("A -> B", {"min": 0}, "go under [parameters]"),
        ("A -> B", {"rate": "k*A", "order": 2}, "'order' is not an option"),
        ("A -> B", "k*A", 'write { rate = "k*A" }'),
        ("A -> B", {"rate": "k*AA"}, "'AA' is not defined"),
        ("A -> B", "k; k", "which a formula cannot use"),
        ("A -> k", "k", "both a species and a parameter"),
        ("A -> t", "k", "'t' is time"),
    ],
)
def test_invalid_reaction_raises_input_error_that_names_it(key, value, message):
    with pytest.raises(InputError) as error:
        load_model({"reactions": {key: value}, "parameters": {"k": {}}})
    assert f"[reactions] {key}: " in str(error.value)
    assert message in str(error.value)
