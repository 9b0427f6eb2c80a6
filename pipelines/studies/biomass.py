"""Biomass passing from living trees to dead trees to humus: section 5.3 of the first paper."""

import numpy as np

import pinn
from pipelines.studies.command import run_script
from pipelines.studies.first_paper import Published, Study
from pipelines.studies.simulated import Simulated

SYSTEM = Simulated(
    equations={"u1": "-a*u1 + b*u2", "u2": "-b*u2 + c*u3", "u3": "-c*u3"},
    parameters={"a": 1.0, "b": 3.0, "c": 5.0},
    start={"u1": 0.0, "u2": 0.0, "u3": 1.0},
    times=np.linspace(0, 1, 11),
)
RECIPE = pinn.Recipe(depth=1, width=10, epochs=71_800)
PUBLISHED = [
    Published(
        "scenario 1 (Table 11)",
        (2.15e-6, 6.9e-5, 4.6e-5),
        (2.3118e-5, 1.8068e-5, 1.5237e-6),
        (2.5427e-5, 1.9955e-5, 1.8709e-6),
    ),
    Published(
        "scenario 2 (Table 11)",
        (8.74e-5, 1.755e-4, 1.0123e-3),
        (2.1915e-5, 2.6433e-5, 3.4797e-5),
        (2.6435e-5, 2.9876e-5, 4.2948e-5),
    ),
    Published("DNN (Table 12)", (2.4e-3, 2.6e-3, 1.5e-2)),
]
run = Study(
    "Biomass transfer",
    SYSTEM,
    RECIPE,
    PUBLISHED,
    suggested_forms={name: f"{name}0 + {name}1*t + {name}2*t^2" for name in SYSTEM.parameters},
    varying={"a": "1 - 0.5*t + 0.8*t^2", "b": "3 + 1.2*t - 1.5*t^2", "c": "5 - 2*t + 1.4*t^2"},
    varying_times=np.linspace(0, 1, 101),
    decimals=6,  # the paper's Table 10
    published_by_depth=[
        (1, 20_000, {"PINN (Table 13)": (1.0000379, 3.0000386, 5.0002103), "DNN (Table 13)": (1.0044, 2.9936, 4.9451)}),
        (2, 15_107, {"PINN (Table 13)": (1.0000603, 2.9999495, 4.9998903), "DNN (Table 13)": (1.0051, 3.0125, 5.0515)}),
        (3, 9800, {"PINN (Table 13)": (0.99996376, 3.000064, 4.999971), "DNN (Table 13)": (1.0044, 2.9936, 4.9451)}),
    ],
).run

if __name__ == "__main__":
    run_script(run)
