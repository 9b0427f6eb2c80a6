"""Prey and predator, with four parameters in two equations: section 5.4 of the first paper."""

from dataclasses import replace

import numpy as np

import pinn
from pipelines.studies.command import run_script
from pipelines.studies.first_paper import Published, Study
from pipelines.studies.simulated import Simulated

SYSTEM = Simulated(
    equations={"P": "P*(a - b*Q)", "Q": "Q*(c*P - d)"},
    parameters={"a": 1.0, "b": 2.0, "c": 1.0, "d": 0.3},
    start={"P": 0.2, "Q": 0.3},
    times=np.linspace(0, 13, 100)[::2],
)
RECIPE = pinn.Recipe(depth=3, width=64, activation="sigmoid", epochs=50_000, points=50)
PUBLISHED = [
    Published(
        "scenario 2 (Tables 14 and 15)", (8.64e-4, 9.619e-4, 2e-6, 0.0), (2.3452e-4, 2.4140e-4), (2.9197e-4, 3.2649e-4)
    ),
    Published("one layer of 20 (Table 16)", (1.24e-4, 2.29e-4, 1.31e-4, 4e-6)),
    Published("DNN (Table 16)", (6.9e-3, 1.4e-2, 5.4e-3, 1.6e-3)),
]
run = Study(
    "Lotka-Volterra",
    SYSTEM,
    RECIPE,
    PUBLISHED,
    suggested_forms={"a": "a0 + a1*t"} | {name: f"{name}0 + {name}1*sin({name}2*t + {name}3)" for name in "bcd"},
    varying={
        "a": "1 + 0.02*t",
        "b": "2 + 0.3*sin(1.3*t + 0.5)",
        "c": "1 + 0.2*sin(0.9*t + 1)",
        "d": "0.3 + 0.05*sin(1.7*t + 2)",
    },
    varying_times=np.linspace(0, 13, 200),
    starts=[{"P": 0.2, "Q": 0.3}, {"P": 0.6, "Q": 0.2}, {"P": 0.3, "Q": 0.9}],
    shallow=replace(RECIPE, depth=1, width=20),
).run

if __name__ == "__main__":
    run_script(run)
