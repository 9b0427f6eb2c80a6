"""The Brusselator, a chemical oscillator: section 5.2 of the first paper."""

import numpy as np

import pinn
from pipelines.studies.command import run_script
from pipelines.studies.first_paper import Published, Study
from pipelines.studies.simulated import Simulated

SYSTEM = Simulated(
    equations={"u": "a + u^2*v - (b + 1)*u", "v": "b*u - u^2*v"},
    parameters={"a": 1.0, "b": 2.5},
    start={"u": 1.0, "v": 1.0},
    times=np.linspace(0, 30, 1000)[::2],
)
RECIPE = pinn.Recipe(depth=3, width=64, epochs=50_000)
PUBLISHED = [
    Published("scenario 2 (Table 6)", (1e-7, 0.0), (1.5247e-6, 1.7520e-6), (2.5625e-6, 3.0892e-6)),
    Published("DNN (Tables 7 and 8)", (3.848e-3, 8.8659e-3), (3.6030e-2, 4.5508e-2), (6.1972e-2, 7.4122e-2)),
]
run = Study(
    "Brusselator",
    SYSTEM,
    RECIPE,
    PUBLISHED,
    # The paper leaves the exponent as an unnamed function of time; here it is linear.
    suggested_forms={"a": "A*exp(-p*t)", "b": "B*exp(q*t)"},
    varying={"a": "1.2*exp(-0.015*t)", "b": "2.5*exp(0.01*t)"},
    varying_times=SYSTEM.times,
    published_cost=[("PINN (Table 7)", 50_000, 111), ("DNN (Table 7)", 50_000, 982)],
    published_by_epochs={
        30_000: (2.8571e-3, 5.4818e-3),
        40_000: (1.5938e-3, 3.3815e-3),
        50_000: (7.9001e-4, 5.5722e-4),
    },
).run

if __name__ == "__main__":
    run_script(run)
