"""The measured tables of ../shared/real with their models. The reference values are those of its README.md."""

from pathlib import Path
from typing import NamedTuple

REAL_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "real"


class FitCase(NamedTuple):
    table_name: str
    model: dict | str  # the model, or the stem of its file in REAL_DIRECTORY/models
    options: dict  # keyword arguments of `ratelaw.fit`
    reference: dict  # the reference fit's constants

    @property
    def table_path(self):
        return REAL_DIRECTORY / self.table_name

    @property
    def model_source(self):
        """The model, or the path of its file."""
        return REAL_DIRECTORY / "models" / f"{self.model}.toml" if isinstance(self.model, str) else self.model


SCRATCH_ASSAY = {
    "equations": {"u": "D*dx(dx(u)) + r*u*(1 - u/0.0017)"},
    "parameters": dict.fromkeys(("D", "r"), {"min": 0, "per_run": True}),
    "space": {"x": {"column": "Position"}},
    "boundary": {"u": {"left": {"slope": 0}, "right": {"slope": 0}}},
    "observe": {"u": "Density"},
}
ALPHA_PINENE = {
    "equations": {
        "y1": "-(p1 + p2)*y1",
        "y2": "p1*y1",
        "y3": "p2*y1 - (p3 + p4)*y3 + p5*y5",
        "y4": "p3*y3",
        "y5": "p4*y3 - p5*y5",
    },
    "parameters": dict.fromkeys(("p1", "p2", "p3", "p4", "p5"), {}),
    "initial": {"t": 0, "y1": 100, "y2": 0, "y3": 0, "y4": 0, "y5": 0},
}
GAS_OIL = {
    "equations": {"y1": "-(p1 + p3)*y1^2", "y2": "p1*y1^2 - p2*y2"},
    "parameters": dict.fromkeys(("p1", "p2", "p3"), {}),
    "initial": {"y1": 1, "y2": 0},
}
LYNX_HARE = {
    "equations": {"Hare": "(a - b*Lynx)*Hare", "Lynx": "(d*Hare - g)*Lynx"},
    "parameters": dict.fromkeys("abgd", {}),
}
INFLUENZA = {
    "equations": {"S": "-beta*S*I/763", "I": "beta*S*I/763 - gamma*I"},
    "parameters": {"beta": {}, "gamma": {}},
    "initial": {"t": "1978-01-21", "S": 762, "I": 1},
    "observe": {"I": "in_bed"},
}
FIT_CASES = {
    "alpha-pinene": FitCase("alpha-pinene.csv", ALPHA_PINENE, {}, {"p1": 5.9259e-5, "p2": 2.9634e-5, "p4": 2.7447e-4}),
    "gas-oil": FitCase("gas-oil.csv", GAS_OIL, {}, {"p1": 11.8467, "p2": 8.3445, "p3": 1.0014}),
    "lynx-hare": FitCase("lynx-hare.csv", LYNX_HARE, {}, {"a": 0.5402, "b": 0.02717, "g": 0.7964, "d": 0.02369}),
    "influenza": FitCase("school-influenza-1978.csv", INFLUENZA, {}, {"beta": 1.669, "gamma": 0.443}),
    "ball": FitCase("ball-drops.xls#Tennis Ball", "ball-drops", {}, {"g": 7.83, "c": 0.0059}),
    "antibiotic": FitCase(
        "antibiotic.txt", "bacteria", {"where": {"variable": "R_R3_0.156"}}, {"mu": 0.337, "K": 0.404}
    ),
    "wall": FitCase("wall.csv", "wall", {}, {"R1": 0.0757, "R2": 0.272, "R3": 0.078, "C1": 212_400, "C2": 113_300}),
    "heaters": FitCase("heaters.txt", "heaters", {}, {"U": 3.35, "alpha1": 0.00578, "alpha2": 0.00301}),
    "friction": FitCase(
        "friction-drive.csv", "friction-drive", {"time": "time_exp"}, {"b": 2.9, "fv": 2.11, "fc": 1.67}
    ),
    "paramecium": FitCase("paramecium.csv", "paramecium", {}, {}),
    "theophylline": FitCase("theophylline.csv", "theophylline", {}, {"ka": 1.49, "CL": 0.0388, "V": 0.485}),
    "remifentanil": FitCase("remifentanil.csv", "remifentanil", {"run": "ID"}, {"CL": 2.66, "V1": 6.589, "V2": 9.272}),
    "stat5": FitCase("stat5.csv", "stat5", {}, {"k1": 0.973, "k2": 0.0759, "k4": 1.68}),
    "italy": FitCase("italy-first-wave.csv", "italy-first-wave", {"holdout": "20%"}, {}),
    "scratch-assay": FitCase(
        "scratch-assay.csv", SCRATCH_ASSAY, {}, {"D[12000]": 260, "D[20000]": 1054, "r[16000]": 0.0486}
    ),
    "battery-resistor": FitCase("battery-pulse.csv", "battery-resistor", {}, {}),
    "battery-one-pair": FitCase(
        "battery-pulse.csv", "battery-one-pair", {}, {"R0": 0.01085, "R1": 0.00522, "tau1": 3.659}
    ),
    "battery-two-pairs": FitCase("battery-pulse.csv", "battery-two-pairs", {}, {}),
    "antigen-stability": FitCase(
        "antigen-stability.csv",
        "antigen-stability",
        {"where": {"validA": 0}, "time": "time"},
        {"n": 8.47, "c0": 98.06},
    ),
    "uk-deaths": FitCase("uk-deaths.csv", "uk-deaths", {}, {}),
    "uk-deaths-delay": FitCase("uk-deaths.csv", "uk-deaths-delay", {}, {}),
    "focus-c": FitCase("focus-c.csv", "focus-c", {}, {"beta": 1.92}),
    "focus-d": FitCase("focus-d.csv", "focus-d", {}, {"k": 0.0987, "km": 0.00526, "ff": 0.514}),
    "warfarin": FitCase("warfarin.csv", "warfarin", {}, {}),
}
# The table's name, and the keyword arguments of `ratelaw.discover`.
DISCOVERY_CASES = {
    "Paramecium caudatum": ("paramecium.csv", {"where": {"run": "Pc"}, "states": ["Pc"]}),
    "Paramecium aurelia": ("paramecium.csv", {"where": {"run": "Pa"}, "states": ["Pa"]}),
    "antibiotic well": ("antibiotic.txt", {"where": {"variable": "R_R3_0.156"}, "states": ["value"]}),
    "Didinium": ("didinium.txt", {"columns": ["t", "prey", "predator"]}),
    "lynx and hare": ("lynx-hare.csv", {}),
    "tennis ball": ("ball-drops.xls#Tennis Ball", {"states": ["Height"]}),
    "friction drive": ("friction-drive.csv", {"time": "time_exp", "states": ["q_meas"], "inputs": ["u_in"]}),
}
