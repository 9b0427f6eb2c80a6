"""Write the simulated example tables again: python data/simulate.py"""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.integrate import solve_ivp
from scipy.special import erfcx

OUTPUT_DIRECTORY = Path(__file__).parent


def solve_ode(compute_derivatives, start, times):
    return solve_ivp(compute_derivatives, (times[0], times[-1]), start, "LSODA", times, rtol=1e-12, atol=1e-14).y


def write_table(name, description, table):
    text = table.to_csv(index=False, float_format="%.5g", lineterminator="\n")
    (OUTPUT_DIRECTORY / f"{name}.csv").write_text(f"# Simulated, not measured: {description}\n{text}")


def write_chain_sine(rng):
    def compute_derivatives(t, state):
        flux = (2 + 0.8 * np.sin(9 * t + 0.5)) * state[0]
        return -flux, flux - 0.7 * state[1]

    t = np.linspace(0, 1.5, 76)
    a, b = solve_ode(compute_derivatives, [1, 0], t) + rng.normal(0, 0.002, (2, len(t)))
    write_table("chain-sine", "a chain reaction, with noise of 0.002", pd.DataFrame({"t": t, "A": a, "B": b}))


def write_outbreak(rng):
    def compute_derivatives(t, state):
        susceptible, infected, _ = state
        cases = (0.07 + 0.21 / (1 + np.exp(0.25 * (t - 30)))) * susceptible * infected / 2e6
        return -cases, cases - 0.11 * infected, 0.11 * infected

    t = np.arange(91)
    counts = solve_ode(compute_derivatives, [2e6 - 250, 200, 50], t)[1:] * rng.lognormal(0, 0.02, (2, len(t)))
    active, recovered = counts.round().astype(int)
    table = pd.DataFrame({"Date": pd.date_range("2024-02-01", periods=len(t)), "Active cases": active})
    write_table("outbreak", "an SIR epidemic, with 2% noise", table.assign(Recovered=recovered))


def write_enzyme(rng):
    def compute_derivatives(t, state):
        flux = 1.5 * state[0] / (0.8 + state[0])
        return -flux, flux - 0.3 * state[1]

    t = np.linspace(0, 8, 41)
    runs = []
    for name, start in {"low": [1.5, 0], "middle": [4, 2], "high": [7, 0]}.items():
        substrate, product = solve_ode(compute_derivatives, start, t) + rng.normal(0, 0.015, (2, len(t)))
        runs.append(pd.DataFrame({"run": name, "t": t, "S": substrate, "P": product}))
    write_table("enzyme", "a saturating enzyme whose product decays, with noise of 0.015", pd.concat(runs))


def write_dose_response(rng):
    dose = np.geomspace(0.1, 30, 40)
    response = 80 * dose**2 / (2.5**2 + dose**2) + rng.normal(0, 0.6, len(dose))
    write_table("dose-response", "a Hill curve, with noise of 0.6", pd.DataFrame({"dose": dose, "response": response}))


def write_receptor(rng):
    t, rows = np.linspace(0, 10, 41), []
    for name, ligand in {"low": 0.5, "high": 3}.items():

        def compute_derivatives(t, state, ligand=ligand):
            return 0.8 * np.exp(-0.2 * t) * ligand * (1 - state) - 0.5 * state

        active = solve_ode(compute_derivatives, [0], t)[0] + rng.normal(0, 0.002, len(t))
        columns = {"observableId": "active", "simulationConditionId": name, "time": t, "measurement": active}
        rows.append(pd.DataFrame(columns))
    path = OUTPUT_DIRECTORY / "receptor-measurements.tsv"
    pd.concat(rows).to_csv(path, sep="\t", index=False, float_format="%.4g", lineterminator="\n")


def write_boom_bust(rng):
    t, history, flies = np.arange(0, 60, 0.5), lambda _: [50.0], []
    for segment_start in range(0, 60, 2):  # a lag at a time, over which the past is known
        compute_derivatives = lambda t, size, history=history: 0.9 * size * (1 - history(t - 2)[0] / 500)  # noqa: E731
        history = solve_ivp(
            compute_derivatives,
            (segment_start, segment_start + 2),
            history(segment_start),
            dense_output=True,
            rtol=1e-10,
        ).sol
        flies += list(history(t[(t >= segment_start) & (t < segment_start + 2)])[0])
    table = pd.DataFrame({"t": t, "N": flies + rng.normal(0, 10, len(t))})
    write_table("boom-bust", "logistic growth with a delay, with noise of 10", table)


def write_relaxation(rng):
    t = np.r_[0, np.geomspace(0.05, 200, 60)]
    stress = 10 * erfcx(0.4 * np.sqrt(t)) + rng.normal(0, 0.04, len(t))
    write_table("relaxation", "relaxation of order 1/2, with noise of 0.04", pd.DataFrame({"t": t, "stress": stress}))


def write_trapped_bead(rng):
    x, decay = [0.0], np.exp(-2 * 0.1)
    for innovation in rng.normal(size=799):
        x.append(decay * x[-1] + 1.5 * np.sqrt((1 - decay**2) / 4) * innovation)
    table = pd.DataFrame({"t": 0.1 * np.arange(len(x)), "x": x + rng.normal(0, 0.3, len(x))})
    write_table("trapped-bead", "an Ornstein-Uhlenbeck process, with noise of 0.3", table)


def write_dye(rng):
    t, x = (axis.ravel() for axis in np.meshgrid(np.arange(11.0), np.arange(0, 20.1, 0.5), indexing="ij"))
    variance = 1 + 2 * 0.1 * t
    c = np.exp(-((x - 5 - 0.8 * t) ** 2) / (2 * variance)) / np.sqrt(variance) + rng.normal(0, 0.01, len(t))
    write_table("dye", "dye that drifts and spreads, with noise of 0.01", pd.DataFrame({"t": t, "Position": x, "c": c}))


if __name__ == "__main__":
    for write_example in (
        write_chain_sine,
        write_outbreak,
        write_enzyme,
        write_dose_response,
        write_receptor,
        write_boom_bust,
        write_relaxation,
        write_trapped_bead,
        write_dye,
    ):
        write_example(np.random.default_rng(0))
