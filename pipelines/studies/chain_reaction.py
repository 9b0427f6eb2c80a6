"""The chain reaction A → B → C: section 5.1 of the first paper."""

import numpy as np

import pinn
from pipelines.studies.command import run_script
from pipelines.studies.first_paper import Published, Study
from pipelines.studies.simulated import Simulated

SYSTEM = Simulated(
    equations={"z1": "-k1*z1", "z2": "k1*z1 - k2*z2"},
    parameters={"k1": 5.0, "k2": 1.0},
    start={"z1": 1.0, "z2": 0.0},
    times=np.linspace(0, 1, 11),
)
RECIPE = pinn.Recipe(depth=1, width=40, activation="sigmoid", epochs=90_000)
PUBLISHED = [
    Published("scenario 1 (Table 2)", (8.6e-6, 4.95e-6), (2.7979e-7, 3.0801e-6), (3.6187e-7, 3.4519e-6)),
    Published("scenario 2 (Table 2)", (5.193e-4, 1.917e-4), (1.7826e-5, 3.7310e-5), (2.1991e-5, 4.5131e-5)),
    Published("DNN (Tables 3 and 4)", (6.43e-5, 1.9e-5), (2.1615e-6, 2.3330e-5), (2.6541e-6, 2.3827e-5)),
]
run = Study(
    "First-order irreversible chain reaction",
    SYSTEM,
    RECIPE,
    PUBLISHED,
    suggested_forms={"k1": "A*sin(w*t + p) + C", "k2": "a*exp(-b*t) + c*exp(d*t) + K"},
    varying={"k1": "1.5*sin(12*t + 0.4) + 5", "k2": "0.9*exp(-6*t) + 0.1*exp(1.5*t) + 0.5"},
    varying_times=np.linspace(0, 1, 101),
    given_forms=["k2"],
    decimals=6,  # the paper's Table 1
    published_cost=[("PINN (Table 3)", 90_000, 40), ("DNN (Table 3)", 90_000, 124)],
    published_by_depth=[
        (1, 21_378, {"PINN (Table 5)": (4.99815, 1.0002131), "DNN (Table 5)": (4.9925046, 0.99694)}),
        (2, 24_358, {"PINN (Table 5)": (5.0000534, 1.00021), "DNN (Table 5)": (4.9999063, 1.0000036)}),
        (3, 16_021, {"PINN (Table 5)": (4.999991, 0.9999847), "DNN (Table 5)": (5.0050346, 1.0018185)}),
    ],
).run

if __name__ == "__main__":
    run_script(run)
