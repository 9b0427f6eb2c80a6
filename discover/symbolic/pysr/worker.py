"""The process in which PySR runs:  python worker.py FOLDER JOBS REPLIES LIFELINE [--download]

It is run by its path and imports nothing of ratelaw: it may live in another environment, and torch crashes Julia.
JOBS, REPLIES and LIFELINE are pipes, since PySR reads the keyboard and Julia prints freely. A line of JOBS names a
JSON file in FOLDER. A line of REPLIES is a JSON object: first the version, then each job's front.
"""

from __future__ import annotations

import inspect
import json
import os
import shutil
import signal
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

# Julia compiles the search for one set of operators, so every job has the same.
SETTINGS: dict[str, Any] = {
    "binary_operators": ["+", "-", "*", "/", "^"],
    "unary_operators": ["sin", "cos", "exp", "log", "sqrt"],
    "constraints": {"^": (5, 1), "sin": 7, "cos": 7, "exp": 7, "log": 7, "sqrt": 7},
    "nested_constraints": {
        outer: dict.fromkeys(["sin", "cos", "exp", "log", "sqrt", "^"], 0)
        for outer in ["sin", "cos", "exp", "log", "sqrt", "^"]
    },
    "maxsize": 25,
    "populations": 8,
    "population_size": 33,
    "niterations": 1_000_000,  # a job's own limits end it
    "parsimony": 0.0,
    "adaptive_parsimony_scaling": 100.0,
    "early_stop_condition": "(loss, complexity) -> loss < 1e-12 && complexity < 12",
    "batching": False,
    "precision": 64,
    "print_precision": 16,
    "deterministic": True,
    "update": False,
    "verbosity": 0,
    "progress": False,
    "temp_equation_file": True,  # which also stops PySR from writing a pickle
}
# The loss gives each term of a sum its least-squares coefficient, so that evolution has only the terms to find.
# Operators 1 and 2 are + and -.
OBJECTIVE = """
function projected_loss(tree, dataset::Dataset{T,L}, options)::L where {T,L}
    roots = sqrt.(dataset.weights)
    misfit = dataset.y .* roots
    basis, pending = Vector{T}[], [tree]
    while !isempty(pending)
        node = pop!(pending)
        if node.degree == 2 && node.op <= 2
            push!(pending, node.l, node.r)
            continue
        end
        values, finite = eval_tree_array(node, dataset.X, options)
        finite || return L(Inf)
        column::Vector{T} = values .* roots
        whole = column' * column
        isfinite(whole) || return L(Inf)
        for earlier in basis
            column .-= (earlier' * column) .* earlier
        end
        rest = column' * column
        rest > 1e-12 * whole + 1e-200 || continue
        column .*= 1 / sqrt(rest)
        misfit .-= (column' * misfit) .* column
        push!(basis, column)
    end
    return misfit' * misfit / length(misfit)
end
"""
_CYCLES = 60  # of mutation between two rounds of fitting constants; the default leaves a short search too few rounds
_RESUME = "import runpy, sys; runpy.run_path(sys.argv[1])['process_jobs'](sys.argv[2], *map(int, sys.argv[3:5]))"


def wait_for_parent_exit(lifeline: int, directory: str) -> None:
    """Kill the whole process group once the parent is gone, however it ended.

    This takes a process: a thread would never run while Julia holds the interpreter's lock.
    """
    os.read(lifeline, 1)
    shutil.rmtree(directory, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def start_julia_host() -> None:
    """For PySR 0.x, become a Julia process that hosts Python, by PyJulia's own launcher.

    Hosted by conda's statically linked Python, Julia cannot use compiled modules, and compiles them at every start.
    """
    os.environ["JULIA_PROJECT"] = f"@pysr-{version('pysr')}"
    for name in ("PYTHONPATH", "PYTHONHOME"):
        os.environ.pop(name, None)
    os.environ["PYTHONNOUSERSITE"] = "1"
    # Julia would load its own, older C++ library first, which the environment's SciPy cannot use.
    if (library := Path(sys.prefix, "lib", "libstdc++.so.6")).exists():
        os.environ["LD_LIBRARY_PATH"] = str(library.parent)
        os.environ["LD_PRELOAD"] = library.name  # by name, as this list cannot hold a path with spaces
    os.execv(sys.executable, [sys.executable, "-m", "julia.python_jl", "-c", _RESUME, *sys.argv])


def require_offline_packages() -> None:
    """From version 1, importing PySR fetches whatever it lacks."""
    import juliapkg

    if not juliapkg.resolve(dry_run=True):
        sys.exit("PySR's Julia packages are missing or out of date.")
    # Set any earlier, this could record an empty Julia environment as complete.
    os.environ["PYTHON_JULIAPKG_OFFLINE"] = "yes"


def get_version_settings(regressor: type) -> dict[str, Any]:
    """The settings that the versions name differently. Only in serial mode does a seed repeat a search."""
    if "parallelism" in inspect.signature(regressor).parameters:
        return {"parallelism": "serial", "ncycles_per_iteration": _CYCLES, "loss_function": OBJECTIVE}
    return {"procs": 0, "multithreading": False, "ncyclesperiteration": _CYCLES, "full_objective": OBJECTIVE}


def search(job: dict[str, Any], directory: str) -> list[dict[str, Any]]:
    import numpy as np
    from pysr import PySRRegressor

    with tempfile.TemporaryDirectory(dir=directory) as scratch:
        model = PySRRegressor(**SETTINGS | get_version_settings(PySRRegressor) | job["settings"], tempdir=scratch)
        model.fit(np.array(job["inputs"]), np.array(job["target"]), weights=np.array(job["weights"]))
    return [{"complexity": int(row.complexity), "equation": str(row.equation)} for row in model.equations_.itertuples()]


def run_warmup_search(directory: str) -> None:
    """A tiny search, so that compiling is over before a job's clock starts."""
    inputs = [[0.1 * row, 1.0 / row] for row in range(1, 21)]
    settings = {"niterations": 1, "random_state": 0, "max_evals": 100_000, "timeout_in_seconds": 600.0}
    search(
        {"inputs": inputs, "target": [x / (1 + y) for x, y in inputs], "weights": [1.0] * 20, "settings": settings},
        directory,
    )


def process_jobs(directory: str, jobs: int, replies: int) -> None:
    run_warmup_search(directory)
    with open(jobs) as names, open(replies, "w", buffering=1) as answers:
        print(json.dumps({"version": version("pysr")}), file=answers)
        for name in names:
            job = json.loads(Path(directory, name.strip()).read_text())
            print(json.dumps({"front": search(job, directory)}), file=answers)


def main() -> None:
    directory, (jobs, replies, lifeline) = sys.argv[1], map(int, sys.argv[2:5])
    if os.fork() == 0:
        os.close(jobs)
        os.close(replies)
        wait_for_parent_exit(lifeline, directory)
    if version("pysr").startswith("0."):
        start_julia_host()
    if "--download" not in sys.argv[5:]:
        require_offline_packages()
    process_jobs(directory, jobs, replies)


if __name__ == "__main__":
    main()
