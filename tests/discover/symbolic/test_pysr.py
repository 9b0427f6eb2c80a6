"""The tests marked `pysr` run real searches, and need `ratelaw setup-pysr` first."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import sympy as sp
from click.testing import CliRunner

import pipelines
from discover.network import learn
from discover.symbolic import pysr
from discover.symbolic.pysr.installation import DIRECTORY_VARIABLE, Installation, find_installation
from discover.symbolic.pysr.proposer import parse_front, with_coefficients
from dynamics.errors import FitError, InputError
from dynamics.simulation import integrate
from dynamics.statistics.metrics import compute_relative_l2
from pipelines.cli import main

t, S, E = sp.symbols("t S E")


@pytest.fixture
def installation_directory(tmp_path, monkeypatch):
    monkeypatch.setenv(DIRECTORY_VARIABLE, str(tmp_path))
    return tmp_path


def test_resolve_search_without_installation(installation_directory):
    assert pysr.resolve_search("builtin") == pysr.SearchPlan(builtin=True, pysr=False)
    automatic = pysr.resolve_search("auto")
    assert automatic.builtin and not automatic.pysr
    assert "ran without PySR" in automatic.note
    with pytest.raises(InputError, match="ratelaw setup-pysr"):
        pysr.resolve_search("pysr")
    with pytest.raises(InputError, match="Did you mean 'pysr'"):
        pysr.resolve_search("PySR")
    assert not list(installation_directory.iterdir())


def test_resolve_search_with_installation_uses_pysr(installation_directory):
    Installation([sys.executable], {}).record()
    assert pysr.resolve_search("auto") == pysr.SearchPlan(builtin=True, pysr=True)
    assert pysr.resolve_search("pysr") == pysr.SearchPlan(builtin=False, pysr=True)


@pytest.mark.parametrize("record", ["", "[]", '{"command": []}', '{"command": ["/deleted/python"], "variables": {}}'])
def test_corrupt_or_deleted_installation_is_not_found(installation_directory, record):
    (installation_directory / "installation.json").write_text(record)
    assert find_installation() is None


def test_conda_setup_reports_missing_package_manager(installation_directory):
    environment = {"PATH": str(installation_directory), "MAMBA_EXE": None, "CONDA_EXE": None}
    outcome = CliRunner().invoke(main, ["setup-pysr", "--conda"], env=environment)
    assert outcome.exit_code == 2
    assert "micromamba, mamba or conda" in outcome.output
    assert find_installation() is None


def test_parse_front_skips_invalid_formulas_without_executing():
    texts = ["x0", "(x0 ^ 2.0) * -1.5e-3 + x1", "x0 * Inf", "__import__('os')", "x0"]
    assert parse_front(texts, [S, E / 10]) == [S, -1.5e-3 * S**2.0 + E / 10]


def test_worker_exit_error_includes_last_output(installation_directory):
    Installation([sys.executable, "-c", "raise SystemExit('No Julia here')"], {}).record()
    with pytest.raises(FitError, match="stopped unexpectedly.*No Julia here"):
        pysr.propose([1, 2, 3], [2, 4, 7], [t], seconds=1, seed=0)


def test_julia_error_includes_cause_and_advice_for_installation_method(installation_directory):
    log = "ERROR: LoadError: Package X not found\nStacktrace:\n [1] require(into::Module)\n   @ Base ./loading.jl:1"
    for variables, advice in (({}, "run `ratelaw setup-pysr` again"), ({"CONDA_PREFIX": "env"}, "delete .* --conda")):
        Installation([sys.executable, "-c", f"raise SystemExit({log!r})"], variables).record()
        with pytest.raises(FitError, match=f"Package X not found.*{advice}"):
            pysr.propose([1, 2, 3], [2, 4, 7], [t], seconds=1, seed=0)


@pytest.mark.parametrize("job", ["fit", "open term", "discover", "distil"])
def test_stale_installation_falls_back_to_builtin_search(installation_directory, job):
    (python := installation_directory / "python").write_text("#!/deleted/python\n")
    python.chmod(0o755)
    Installation([str(python)], {}).record()
    times = np.linspace(0, 3, 40)
    data = {"t": times, "x": np.exp(-0.5 * times - 0.1 * times**2 * (job == "fit"))}
    varying = {"equations": {"x": "-k*x"}, "parameters": {"k": {"varying": True}}}
    result = {
        "fit": lambda: pipelines.calibrate(data, varying),
        "open term": lambda: pipelines.identify(data, model={"equations": {"x": "unknown(x)"}}),
        "discover": lambda: pipelines.identify(data),
        "distil": lambda: pipelines.distil(data, target="x"),
    }[job]()
    assert result.status == "converged" and "ratelaw setup-pysr" in " ".join(result.notes)
    if job == "fit":
        assert float(result.parameters["k"].formula.subs(t, 1)) == pytest.approx(0.7, rel=1e-3)
        with pytest.raises(FitError, match="PySR stopped"):
            pipelines.calibrate(data, varying, search="pysr")


def test_term_coefficients_are_refitted_by_least_squares():
    inputs = np.random.default_rng(0).uniform(1, 2, (20, 2))
    arguments = [S, E], inputs, 3 * inputs.prod(axis=1) - 0.5, np.ones(20)
    coefficients = with_coefficients(7.0 * S * E + E + 2, *arguments).as_coefficients_dict()
    assert {term: float(value) for term, value in coefficients.items()} == pytest.approx({S * E: 3, 1: -0.5})
    assert with_coefficients(sp.log(S - 5), *arguments) is None


def count_live_processes(process_group):
    rows = map(str.split, subprocess.check_output(["ps", "-A", "-o", "pgid=,stat="], text=True).splitlines())
    return sum(int(group_id) == process_group and not state.startswith("Z") for group_id, state in rows)


def wait_until_terminated(process_group):
    """Return whether all processes of the group terminate within 20 seconds."""
    deadline = time.monotonic() + 20
    while count_live_processes(process_group) and time.monotonic() < deadline:
        time.sleep(0.1)
    return not count_live_processes(process_group)


def compute_min_error(front, symbols, inputs, target):
    with np.errstate(all="ignore"):
        return min(compute_relative_l2(sp.lambdify(symbols, formula)(*inputs), target) for formula in front)


TIMES = np.linspace(0, 1, 80)
CURVE = 5 + 1.5 * np.sin(12 * TIMES + 0.4)


@pytest.mark.pysr
def test_propose_recovers_sinusoid():
    front = pysr.propose(TIMES, CURVE, [t], seconds=20, seed=0)
    assert compute_min_error([formula for formula in front if formula.has(sp.sin, sp.cos)], [t], [TIMES], CURVE) < 1e-3


@pytest.mark.pysr
def test_propose_recovers_right_hand_side_from_network():
    times = np.linspace(0, 14, 141)
    states = integrate(lambda _, x: [x[0] * (1.1 - 0.4 * x[1]), x[1] * (0.3 * x[0] - 0.9)], [5.0, 1.5], times)
    (trajectory,) = learn({"t": times, "S": states[:, 0], "E": states[:, 1]}).trajectories
    front = pysr.propose(trajectory.states, trajectory.slopes[:, 0], [S, E], seconds=10, seed=0)
    test_inputs = np.random.default_rng(0).uniform(0.1, 10, (2, 50))
    assert compute_min_error(front, [S, E], test_inputs, test_inputs[0] * (1.1 - 0.4 * test_inputs[1])) < 1e-3


@pytest.mark.pysr
def test_propose_reuses_worker_and_handles_extreme_scales():
    worker, amounts = pysr.start(), np.linspace(1e-6, 9e-6, 30)
    front = pysr.propose(amounts, 4e15 * amounts**2, [S], seconds=5, seed=1)
    assert compute_min_error(front, [S], [3 * amounts], 36e15 * amounts**2) < 1e-4
    assert pysr.start() is worker


@pytest.mark.pysr
def test_keyboard_interrupt_terminates_worker():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job started in the background ignores it
    worker = pysr.start()
    worker.wait_until_ready(1800)
    threading.Timer(2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        pysr.propose(TIMES, np.random.default_rng(0).normal(size=80), [t], seconds=600, seed=0)
    assert wait_until_terminated(worker.process.pid)
    assert not worker.directory.exists()


@pytest.mark.pysr
def test_startup_timeout_terminates_worker():
    pysr.stop()
    worker = pysr.start()
    with pytest.raises(FitError, match="did not start within"):
        pysr.propose(TIMES, CURVE, [t], seconds=20, seed=0, limit=3)
    assert wait_until_terminated(worker.process.pid)


@pytest.mark.pysr
def test_worker_terminates_when_parent_is_killed():
    script = "from discover.symbolic import pysr; print(pysr.start().process.pid, flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        process_group = int(parent.stdout.readline())
        time.sleep(3)
        assert count_live_processes(process_group) >= 2
        os.kill(parent.pid, signal.SIGKILL)
    assert wait_until_terminated(process_group)
