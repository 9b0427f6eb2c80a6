"""The prior over formulas, as description lengths in nats. Each shape's length stands beside its definition."""

import math

SIGN = 0.7
"""Of a term: log 2."""

REUSE = 0.7
"""To refer to a term or a factor that the system already has."""

VARIABLE = 0.5
"""For each variable of a monomial, beside the choice of it."""

SAME_STATE = 0.3
"""In place of that choice, since a rate depends on its own state more often than on any one other."""

DEGREE = 0.9
"""For each power beyond the first."""

RECIPROCAL = 2.0
"""For a negative power."""

FACTOR = 1.0
"""To use any factor at all."""

OVERLAP = 1.0
"""For a power of a variable beside a factor of it with a fitted constant, which together imitate most curves."""

SMALL_ANGLE = 2.0
"""For a sine whose argument stays within two radians of zero, where it imitates a polynomial."""

FREE_FREQUENCY = 1.8
"""A sinusoid can take far more distinct shapes than the digits of its frequency account for."""

TOTAL = 2.0
"""For one over the sum of all states, whose variables need no choice."""

SUM, SUMMAND, RECIPROCAL_SUMMAND = 1.0, 2.7, 1.5
"""Inside a factor: for a sum, for each summand beyond its second, and for each with a negative power."""

POWER_OF_SUM = 0.5
"""Sums stand in denominators far more often than under other powers."""

EXPONENTS: dict[object, float] = {None: 2.5, -1: 1.8, 0.5: 2.8, -0.5: 3.2, -2: 3.0, 2: 3.2}
"""Of a power of a sum. None stands for a fitted exponent."""

RARE_EXPONENT = 4.5

UNEQUAL_RATIO = 1.5
"""For an equation in which a shared term has a ratio other than ±1."""

REACTANT, SECOND_ORDER = 1.0, 1.5
"""For each reactant of a reaction beside the choice of it, and for having two."""

CATALYST, EMPTY_SIDE = 2.0, 1.5
"""For a species on both sides of a reaction, and for a side with none. Most convert measured species into others."""

OPERATION, FUNCTION = 0.7, 2.0
"""In a formula from outside the grammar: a sum or a product, and one of about seven functions."""

TIME = 10.0
"""For time in a system that should be autonomous. Along one run, a function of time can imitate anything."""

HIDDEN_STATE = 2.0
"""For a hidden state that is no velocity."""

STATE_IN_CURVE = 3.0
"""For each use of a state in a parameter that was declared a function of time. Any monotonic state imitates time."""

SHIFTED_ORIGIN = 2.0
"""For counting time in a user's form from the start of the data, and not from zero."""

SINUSOID = 10.0
"""What the entries above amount to for a + b sin(w t + p), beside its constants."""

PERIODIC_BOUNDARY = 3.0
"""So that ends at which nothing happens are taken as closed."""

APPROXIMATE_FORM_WEIGHT = 1.8
"""Multiplies a form's length where no noise level tests it, since some unusual form then always fits by chance."""

TEXTBOOK_CONSTANT, TEXTBOOK_FORM, TEXTBOOK_FORM_WEIGHT = 1.0, 2.5, 0.3
"""An approximate law's growth or decay of a state by itself: each constant, and the weight of up to so much form."""

NEGATIVE_AMOUNT = 2.0
"""For a shared term, or an approximate law, that would take an amount below zero."""


def compute_constant_length(sample_count: float) -> float:
    """Return the length of one constant at the precision that the data support, which is at least one digit."""
    return 0.5 * math.log(max(sample_count, 100.0))
