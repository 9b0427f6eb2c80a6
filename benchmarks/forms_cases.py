"""Tables for benchmarks/forms.py, from closed forms and from solvers that share no code with ratelaw's."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import pandas as pd
from scipy.integrate import quad, solve_ivp

POSITIVE = {"min": 0}
NOISE_LEVELS = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2)


@dataclass(frozen=True)
class Case:
    simulate: Callable  # returns the table without measurement noise; takes a random generator if `is_stochastic`
    model: dict
    truth: dict  # the constants' values
    is_stochastic: bool = False
    terms: dict = field(default_factory=dict)  # the true terms of each state's equation, for discovery

    def sample_table(self, seed, noise=0.01):
        """Return the table with Gaussian noise, whose sd is `noise` times each column's standard deviation."""
        rng = np.random.default_rng(seed)
        table = (self.simulate(rng) if self.is_stochastic else self.simulate()).copy()
        for name in table.columns.difference(["t", "x", "run"]):
            table[name] += noise * table[name].std() * rng.normal(size=len(table))
        return table


def build_case(simulate, equations, truth, is_stochastic=False, terms=None, **sections):
    """Every constant is unknown and positive, with no initial guess. `sections` are added to the model."""
    model = {"equations": equations, "parameters": dict.fromkeys(truth, POSITIVE), **sections}
    return Case(simulate if is_stochastic else cache(simulate), model, truth, is_stochastic, terms or {})


def solve_dde(right_hand_side, initial_state, delay, times, names=("y",)):
    """Solve y' = right_hand_side(y(t), y(t - delay)) by the method of steps, from a constant history."""
    history, start_time, state, rows = (lambda _: np.array(initial_state, float)), 0.0, initial_state, []
    while start_time <= times[-1]:
        end_time = start_time + delay
        segment = solve_ivp(
            lambda t, y, history=history: right_hand_side(y, history(t - delay)),
            (start_time, end_time),
            state,
            "DOP853",
            dense_output=True,
            rtol=1e-10,
            atol=1e-12,
        )
        rows += [segment.sol(t) for t in times[(times >= start_time) & (times < end_time)]]
        history, start_time, state = segment.sol, end_time, segment.y[:, -1]
    return pd.DataFrame(rows, columns=list(names)).assign(t=times)


def evaluate_mittag_leffler(order, times):
    """Return E(-t^order), by its integral representation over decay rates."""

    def evaluate_integrand(s, t):
        return np.exp(-t * s ** (1 / order)) / (s**2 + 2 * s * np.cos(np.pi * order) + 1)

    integrals = [quad(evaluate_integrand, 0, 1, (t,))[0] + quad(evaluate_integrand, 1, np.inf, (t,))[0] for t in times]
    return np.sin(np.pi * order) / (np.pi * order) * np.array(integrals)


def simulate_relaxation(order, rate, times):
    return pd.DataFrame({"t": times, "y": 2 * evaluate_mittag_leffler(order, rate ** (1 / order) * times)})


def simulate_ornstein_uhlenbeck(rng, row_count=4000, time_step=0.25):
    y, decay = [1.0], np.exp(-1.0 * time_step)
    for increment in rng.normal(size=row_count - 1):
        y.append(2 + (y[-1] - 2) * decay + 0.5 * np.sqrt((1 - decay**2) / 2) * increment)
    return pd.DataFrame({"t": time_step * np.arange(row_count), "y": y})


def simulate_cox_ingersoll_ross(rng, row_count=4000, time_step=0.25):
    """Sample the square-root process from its exact noncentral chi-square transition density."""
    y, scale = [1.0], 0.5**2 * (1 - np.exp(-time_step)) / 4
    for _ in range(row_count - 1):
        y.append(scale * rng.noncentral_chisquare(4 * 2 / 0.5**2, y[-1] * np.exp(-time_step) / scale))
    return pd.DataFrame({"t": time_step * np.arange(row_count), "y": y})


def solve_sde(rng, drift, diffusion, initial_state, row_count, time_step, names=("y",), substep_count=50):
    """Integrate by the Euler-Maruyama method. Only the first len(names) states are measured."""
    state, rows, substep = np.array(initial_state, float), [], time_step / substep_count
    for increments in rng.normal(size=(row_count, substep_count, len(initial_state))) * substep**0.5:
        rows.append(state[: len(names)])
        for increment in increments:
            state = state + substep * np.array(drift(*state)) + np.array(diffusion(*state)) * increment
    return pd.DataFrame(rows, columns=list(names)).assign(t=time_step * np.arange(row_count))


def build_long_table(times, positions, **fields):
    axes = {"t": np.repeat(times, len(positions)), "x": np.tile(positions, len(times))}
    return pd.DataFrame(axes | {name: np.ravel(values) for name, values in fields.items()})


def solve_periodic_pde(
    right_hand_side, initial_profiles, low, high, times, positions, mode_count=256, method="DOP853", is_mirrored=False
):
    """Solve on [low, high] by a Fourier spectral method.

    `right_hand_side` takes the spatial derivative operator and the fields. If `is_mirrored`, the domain is extended
    by its reflection, which gives zero-flux boundaries.
    """
    length = (high - low) * (2 if is_mirrored else 1)
    x = low + length * np.arange(mode_count) / mode_count
    spectral_derivative = 2j * np.pi * np.fft.rfftfreq(mode_count, length / mode_count)
    initial_state = np.ravel(
        [profile(np.minimum(x, 2 * high - x) if is_mirrored else x) for profile in initial_profiles.values()]
    )

    def differentiate(values, order=1):
        return np.fft.irfft(spectral_derivative**order * np.fft.rfft(values))

    solution = solve_ivp(
        lambda t, state: np.ravel(right_hand_side(differentiate, *state.reshape(len(initial_profiles), -1))),
        times[[0, -1]],
        initial_state,
        method,
        times,
        rtol=1e-9,
        atol=1e-12,
    ).y.T.reshape(len(times), len(initial_profiles), mode_count)
    weights = np.r_[1, np.full(mode_count // 2 - 1, 2), 1] / mode_count
    fields = ((np.fft.rfft(solution) * weights) @ np.exp(np.outer(spectral_derivative, positions - low))).real
    return build_long_table(times, positions, **dict(zip(initial_profiles, fields.transpose(1, 0, 2), strict=True)))


def simulate_burgers(time_count=101, position_count=256):
    """The problem of Rudy et al. and of PySINDy's example."""
    times, positions = np.linspace(0, 10, time_count), np.linspace(-8, 8, position_count, endpoint=False)
    initial_profiles = {"u": lambda x: np.exp(-((x + 2) ** 2))}
    return solve_periodic_pde(lambda dx, u: 0.1 * dx(u, 2) - u * dx(u), initial_profiles, -8, 8, times, positions)


def simulate_burgers_shock():
    """The problem of Raissi et al. and DeepXDE, solved by the Cole-Hopf transformation."""
    times, x, viscosity = np.linspace(0, 0.99, 100), np.linspace(-1, 1, 256), 0.01 / np.pi
    fields, z = [-np.sin(np.pi * x)], np.linspace(-12, 12, 1201)
    for t in times[1:]:
        y = x[:, None] - np.sqrt(4 * viscosity * t) * z
        weights = np.exp(-np.cos(np.pi * y) / (2 * np.pi * viscosity) - z**2)
        fields.append(-(np.sin(np.pi * y) * weights).sum(axis=1) / weights.sum(axis=1))
    return build_long_table(times, x, u=fields)


def simulate_fisher_kpp():
    times, positions = np.linspace(0, 8, 41), np.linspace(0, 20, 101)
    initial_profiles = {"u": lambda x: 0.5 * np.exp(-((x - 8) ** 2))}
    return solve_periodic_pde(
        lambda dx, u: 0.2 * dx(u, 2) + u * (1 - u), initial_profiles, 0, 20, times, positions, is_mirrored=True
    )


def simulate_advection_diffusion():
    """A Gaussian profile under advection and diffusion, on a periodic domain."""
    t, x = np.linspace(0, 8, 41)[:, None], np.linspace(0, 10, 100, endpoint=False)
    variance = 0.25 + 2 * 0.05 * t
    field = sum(np.exp(-((x - 3 - 0.8 * t + 10 * k) ** 2) / (2 * variance)) for k in range(-2, 3)) * 0.5 / variance**0.5
    return build_long_table(t[:, 0], x, u=field)


def simulate_mackey_glass(duration, delay=17):
    return solve_dde(
        lambda y, delayed: 0.2 * delayed / (1 + delayed**10) - 0.1 * y, [1.2], delay, np.arange(duration + 1.0)
    )


SPACE = {"x": {"column": "x"}}
PERIODIC = {"space": SPACE, "boundary": {"u": "periodic"}}
NO_FLUX = {"left": {"slope": 0}, "right": {"slope": 0}}
NEUMANN = {"space": SPACE, "boundary": {"u": NO_FLUX}}
DIRICHLET = {"space": SPACE, "boundary": {"u": {"left": {"value": 0}, "right": {"value": 0}}}}
MACKEY_GLASS = {"y": "b*delay(y, tau)/(1 + delay(y, tau)^n) - g*y"}, {"b": 0.2, "g": 0.1, "n": 10, "tau": 17}
MEAN_REVERSION = {"y": "k*(m - y)"}, {"k": 1, "m": 2, "s": 0.5}
BURGERS = {"u": "nu*dx(dx(u)) - a*u*dx(u)"}

DEVELOPMENT = {
    "mackey-glass": build_case(lambda: simulate_mackey_glass(3000), *MACKEY_GLASS),
    "mackey-glass-short": build_case(lambda: simulate_mackey_glass(400), *MACKEY_GLASS),
    "mackey-glass-30": build_case(
        lambda: simulate_mackey_glass(2000, 30), MACKEY_GLASS[0], MACKEY_GLASS[1] | {"tau": 30}
    ),
    "hutchinson": build_case(
        lambda: solve_dde(lambda y, delayed: 0.9 * y * (1 - delayed / 50), [5.0], 2.0, np.linspace(0, 60, 301)),
        {"y": "r*y*(1 - delay(y, tau)/K)"},
        {"r": 0.9, "K": 50, "tau": 2},
    ),
    "relaxation": build_case(
        lambda: simulate_relaxation(0.6, 0.8, np.linspace(0, 20, 201)),
        {"y": "-k*y"},
        {"k": 0.8, "a": 0.6},
        order={"y": "a"},
    ),
    "ornstein-uhlenbeck": build_case(simulate_ornstein_uhlenbeck, *MEAN_REVERSION, True, process_noise={"y": "s"}),
    "square-root": build_case(simulate_cox_ingersoll_ross, *MEAN_REVERSION, True, process_noise={"y": "s*sqrt(y)"}),
    "burgers": build_case(
        simulate_burgers, BURGERS, {"nu": 0.1, "a": 1}, terms={"u": "dx(dx(u)) + u*dx(u)"}, **PERIODIC
    ),
    "burgers-shock": build_case(
        simulate_burgers_shock, BURGERS, {"nu": 0.01 / np.pi, "a": 1}, terms={"u": "dx(dx(u)) + u*dx(u)"}, **DIRICHLET
    ),
    "fisher-kpp": build_case(
        simulate_fisher_kpp,
        {"u": "D*dx(dx(u)) + r*u*(1 - u/K)"},
        {"D": 0.2, "r": 1, "K": 1},
        terms={"u": "dx(dx(u)) + u + u^2"},
        **NEUMANN,
    ),
    "advection-diffusion": build_case(
        simulate_advection_diffusion,
        {"u": "D*dx(dx(u)) - v*dx(u)"},
        {"D": 0.05, "v": 0.8},
        terms={"u": "dx(dx(u)) + dx(u)"},
        **PERIODIC,
    ),
}


def sample_shock_points(seed=0):
    """Return 2,000 random rows of the Burgers shock, as in Raissi et al."""
    return DEVELOPMENT["burgers-shock"].sample_table(seed).sample(2000, random_state=seed)


def simulate_decaying_pulse():
    """A decaying pulse that is advected out of the measured interval, from the closed form on the whole line."""
    t, x = np.linspace(0, 6, 31)[:, None], np.linspace(0, 6, 61)
    variance = 0.3 + 2 * 0.15 * t
    return build_long_table(t[:, 0], x, u=np.exp(-((x - 2 - 0.6 * t) ** 2) / (2 * variance) - 0.2 * t) / variance**0.5)


def simulate_heated_rod():
    """The periodic solution of the heat equation with a sinusoidal temperature at the left boundary."""
    t, x, depth = np.linspace(0, 4, 81)[:, None], np.linspace(0, 3, 16), np.sqrt(2 * 0.3 / 3)
    return build_long_table(t[:, 0], x, u=2 * np.exp(-x / depth) * np.sin(3 * t - x / depth))


def simulate_fractional_logistic(order=0.8, step_count=20_000):
    """Integrate by Diethelm's predictor-corrector method, without truncating the history."""
    step, y, k = 10 / step_count, np.full(step_count + 1, 0.1), np.arange(step_count + 2.0)
    predictor_weights, corrector_weights = np.diff(k**order) / order, np.diff(k ** (order + 1), 2)
    derivatives, scale = np.zeros(step_count + 1), step**order / math.gamma(order)
    for n in range(step_count):
        derivatives[n] = 1.2 * y[n] * (1 - y[n] / 2)
        predicted = 0.1 + scale * derivatives[: n + 1] @ predictor_weights[n::-1]
        initial_weight = n ** (order + 1) - (n - order) * (n + 1) ** order
        history = initial_weight * derivatives[0] + derivatives[n:0:-1] @ corrector_weights[:n]
        y[n + 1] = 0.1 + scale / (order * (order + 1)) * (history + 1.2 * predicted * (1 - predicted / 2))
    return pd.DataFrame({"t": np.linspace(0, 10, 101), "y": y[:: step_count // 100]})


def build_pde_simulator(
    right_hand_side, initial_profiles, length, duration, time_count=41, position_count=100, **options
):
    axes = (
        np.linspace(0, duration, time_count),
        np.linspace(0, length, position_count, endpoint=options.get("is_mirrored", False)),
    )
    return lambda: solve_periodic_pde(
        right_hand_side, initial_profiles, 0, length, *axes, **{"mode_count": 128} | options
    )


# Written after the defaults were fixed.
UNTUNED = {
    "blowflies": build_case(
        lambda: solve_dde(
            lambda y, delayed: 8 * delayed * np.exp(-delayed / 600) - 0.17 * y, [900.0], 15, np.arange(0, 361, 2.0)
        ),
        {"y": "P*delay(y, tau)*exp(-delay(y, tau)/N) - d*y"},
        {"P": 8, "N": 600, "d": 0.17, "tau": 15},
    ),
    "hidden-repressor": build_case(
        lambda: solve_dde(
            lambda y, delayed: [1 / (1 + (delayed[1] / 100) ** 5) - 0.03 * y[0], y[0] - 0.03 * y[1]],
            [3.0, 100.0],
            18.5,
            np.arange(0, 601, 5.0),
            ("m", "p"),
        ).drop(columns="m"),
        {"m": "1/(1 + (delay(p, tau)/K)^n) - d*m", "p": "m - d*p"},
        {"K": 100, "n": 5, "d": 0.03, "tau": 18.5},
    ),
    "slow-relaxation": build_case(
        lambda: simulate_relaxation(0.3, 0.05, np.r_[0, np.geomspace(0.1, 1e6, 80)]),
        {"y": "-k*y"},
        {"k": 0.05, "a": 0.3},
        order={"y": "a"},
    ),
    "fractional-logistic": build_case(
        simulate_fractional_logistic, {"y": "r*y*(1 - y/K)"}, {"r": 1.2, "K": 2, "a": 0.8}, order={"y": "a"}
    ),
    "double-well": build_case(
        lambda rng: solve_sde(rng, lambda y: [y - y**3], lambda y: [0.6], [1], 4000, 0.2),
        {"y": "a*y - b*y^3"},
        {"a": 1, "b": 1, "s": 0.6},
        True,
        process_noise={"y": "s"},
    ),
    "shaken-spring": build_case(
        lambda rng: solve_sde(rng, lambda y, v: [v, -4 * y - 0.8 * v], lambda y, v: [0, 1], [1, 0], 4000, 0.1),
        {"y''": "-k*y - c*y'"},
        {"k": 4, "c": 0.8, "s": 1},
        True,
        process_noise={"y'": "s"},
    ),
    "heated-rod": build_case(
        simulate_heated_rod,
        {"u": "D*dx(dx(u))"},
        {"D": 0.3, "A": 2},
        terms={"u": "dx(dx(u))"},
        space=SPACE,
        boundary={"u": {"left": {"value": "A*sin(3*t)"}, "right": {"slope": 0}}},
    ),
    "open-ends": build_case(simulate_decaying_pulse, {}, {}, terms={"u": "dx(dx(u)) + dx(u) + u"}),
    "porous-growth": build_case(
        build_pde_simulator(
            lambda dx, u: 0.3 * dx(u * dx(u)) + 0.5 * u * (1 - u),
            {"u": lambda x: 0.05 + 0.8 * np.exp(-(x**2))},
            8,
            6,
            is_mirrored=True,
        ),
        {"u": "D*dx(u*dx(u)) + r*u*(1 - u)"},
        {"D": 0.3, "r": 0.5},
        terms={"u": "dx(u*dx(u)) + u + u^2"},
        **NEUMANN,
    ),
    "allen-cahn": build_case(
        build_pde_simulator(
            lambda dx, u: 0.05 * dx(u, 2) + u - u**3,
            {"u": lambda x: 0.3 * np.sin(x) + 0.4 * np.cos(3 * x)},
            2 * np.pi,
            4,
        ),
        {"u": "D*dx(dx(u)) + a*u - b*u^3"},
        {"D": 0.05, "a": 1, "b": 1},
        terms={"u": "dx(dx(u)) + u + u^3"},
        **PERIODIC,
    ),
    "korteweg-de-vries": build_case(
        build_pde_simulator(
            lambda dx, u: -6 * u * dx(u) - dx(u, 3),
            {"u": lambda x: 0.5 / np.cosh((x - 15) / 2) ** 2 + 0.25 / np.cosh((x - 28) / 8**0.5) ** 2},
            50,
            20,
            position_count=200,
        ),
        {"u": "-a*u*dx(u) - b*dx(dx(dx(u)))"},
        {"a": 6, "b": 1},
        terms={"u": "u*dx(u) + dx(dx(dx(u)))"},
        **PERIODIC,
    ),
    "kuramoto-sivashinsky": build_case(
        build_pde_simulator(
            lambda dx, u: -u * dx(u) - dx(u, 2) - dx(u, 4),
            {"u": lambda x: np.cos(2 * np.pi * x / 36) * (1 + np.sin(2 * np.pi * x / 36))},
            36,
            100,
            time_count=101,
            mode_count=64,
        ),
        {"u": "-a*u*dx(u) - b*dx(dx(u)) - c*dx(dx(dx(dx(u))))"},
        {"a": 1, "b": 1, "c": 1},
        terms={"u": "u*dx(u) + dx(dx(u)) + dx(dx(dx(dx(u))))"},
        **PERIODIC,
    ),
    "predator-prey": build_case(
        build_pde_simulator(
            lambda dx, u, v: [0.1 * dx(u, 2) + u - u * v, 0.3 * dx(v, 2) + 0.5 * u * v - 0.7 * v],
            {"u": lambda x: 1 + 0.8 * np.cos(np.pi * x / 5), "v": lambda x: 0.5 + np.exp(-((x - 6) ** 2))},
            10,
            8,
            position_count=51,
            is_mirrored=True,
        ),
        {"u": "Du*dx(dx(u)) + a*u - b*u*v", "v": "Dv*dx(dx(v)) + c*u*v - d*v"},
        {"Du": 0.1, "Dv": 0.3, "a": 1, "b": 1, "c": 0.5, "d": 0.7},
        terms={"u": "dx(dx(u)) + u + u*v", "v": "dx(dx(v)) + v + u*v"},
        space=SPACE,
        boundary={"u": NO_FLUX, "v": NO_FLUX},
    ),
}
