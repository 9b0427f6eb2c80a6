import ast
import subprocess
import sys
from pathlib import Path

import pytest

import pipelines
import ratelaw
from dynamics.observation.distributions import DISTRIBUTIONS

ROOT = Path(__file__).parents[1]
OWNERS = {
    "lower_problem": "pinn/estimation/lowering.py",
    "select_solver": "pinn/selection.py",
    "run_multistart": "pinn/search/multistart.py",
    "select_noise_model": "dynamics/observation/selection.py",
    "compute_log_likelihood": "dynamics/observation/likelihood.py",
    "estimate_autocorrelation": "dynamics/observation/autocorrelation.py",
    "compute_residual_diagnostics": "dynamics/observation/diagnostics.py",
    "compute_intervals": "pinn/inference/uncertainty.py",
    "profile_parameter": "pinn/inference/profiles.py",
    "classify_time_dependence": "pinn/time_varying/classification.py",
    "build_schedule": "dynamics/models/schedule.py",
    "simulate_system": "dynamics/simulation/driver.py",
    "search_structures": "discover/search/loop.py",
    "classify_support": "discover/search/support.py",
    "build_record": "pinn/inference/record.py",
}
# They parse the names that users write, of noises and of priors.
SCHEMA_PATHS = ("dynamics/models/file.py", "dynamics/models/entries.py", "dynamics/formats/petab_")


@pytest.fixture(scope="module")
def syntax_nodes():
    """Every syntax node of the source, with the path of its file."""
    paths = [
        path for package in ("dynamics", "pinn", "discover", "pipelines") for path in (ROOT / package).rglob("*.py")
    ]
    return [
        (path.relative_to(ROOT).as_posix(), node) for path in paths for node in ast.walk(ast.parse(path.read_bytes()))
    ]


def test_core_functions_are_defined_once(syntax_nodes):
    definitions = [(node.name.lstrip("_"), path) for path, node in syntax_nodes if isinstance(node, ast.FunctionDef)]
    assert sorted(item for item in definitions if item[0] in OWNERS) == sorted(OWNERS.items())


def test_only_the_observation_package_names_a_noise_kind(syntax_nodes):
    kinds = set(DISTRIBUTIONS) - {"normal"}  # the default, which least squares assumes
    paths = {path for path, node in syntax_nodes if isinstance(node, ast.Constant) and node.value in kinds}
    assert {path for path in paths if not path.startswith(("dynamics/observation/", *SCHEMA_PATHS))} == set()


def test_cli_import_loads_no_numerical_library():
    script = (
        "import sys, ratelaw, pipelines.cli; print(sorted({'torch', 'numpy', 'pandas', 'sympy'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "[]\n"


def test_public_names_resolve_to_definitions():
    assert (ratelaw.fit, ratelaw.discover) == (pipelines.calibrate, pipelines.identify)
    assert all(callable(getattr(ratelaw, name)) for name in ratelaw.__all__)
    with pytest.raises(AttributeError, match="It has: .*fit"):
        _ = ratelaw.calibrate


def test_shooting_and_discovery_load_neither_torch_nor_libsbml():
    script = "import sys, pipelines.jobs.calibration, pinn.inference.record, discover.systems.estimation; "
    script += "print({'torch', 'libsbml._libsbml'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"
