"""`ratelaw setup-pysr`, which downloads Julia and its packages so that no search has to.

Outside a Python environment, the pip route keeps Julia's project in ~/.julia/environments/pyjuliapkg.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from discover.symbolic.pysr.client import Worker, summarize_errors
from discover.symbolic.pysr.installation import CONDA_ROUTE, DIRECTORY_VARIABLE, Installation, get_directory
from dynamics.errors import FitError, InputError
from dynamics.runtime.progress import Progress, skip_progress

# This build ships Julia's packages too. It fails with a later Julia, scikit-learn or pandas.
_CONDA_PACKAGES = ["pysr=0.16.8", "python=3.11", "julia=1.9.4", "scikit-learn<1.6", "pandas<3"]
_ACTIVATED = ["PATH", "CONDA_PREFIX", "JULIA_DEPOT_PATH", "JULIA_PROJECT", "JULIA_LOAD_PATH"]
_SECONDS = 3600.0


def install_pysr(conda: bool = False, progress: Progress = skip_progress) -> str:
    """Prepare the pip-installed PySR, or build a conda-forge environment, and return a line for the user.

    PySR counts as set up only once it has finished a real search, so a failure leaves an earlier set-up in force.
    """
    if os.name != "posix":
        raise InputError("PySR's worker needs Linux or macOS. On Windows use WSL, or the built-in search.")
    try:
        get_directory().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot create {get_directory()}: {error.strerror}. Set {DIRECTORY_VARIABLE} to another directory."
        ) from None
    # -P keeps this directory's modules off the worker's path.
    installation = _create_conda_environment(progress) if conda else Installation([sys.executable, "-P"], {})
    progress("Compiling PySR" if conda else "Downloading Julia and compiling PySR", 0.5)
    worker = Worker(installation, download=True)
    try:
        version = worker.wait_until_ready(_SECONDS)
    except FitError as error:
        advice = installation.repair if conda else f"This route needs Julia's servers. {CONDA_ROUTE}"
        raise FitError(f"{error} {advice}") from None
    worker.close()
    installation.record()
    return f"PySR {version} is set up in {get_directory()}. `--search auto` now uses it."


def _create_conda_environment(progress: Progress) -> Installation:
    candidates = ["micromamba", "mamba", "conda", os.environ.get("MAMBA_EXE", ""), os.environ.get("CONDA_EXE", "")]
    manager = next(filter(None, map(shutil.which, candidates)), None)
    if manager is None:
        raise InputError(
            "--conda needs micromamba, mamba or conda on the PATH. Install one of them, or leave out --conda."
        )
    prefix = get_directory() / "env"
    progress("Building the conda environment", 0.0)
    verb = "install" if (prefix / "conda-meta").is_dir() else "create"
    _run(manager, verb, "-y", "-p", str(prefix), "--override-channels", "-c", "conda-forge", *_CONDA_PACKAGES)
    # Activating once, here, lets the worker start later with no package manager in between.
    python = str(prefix / "bin" / "python")
    script = "import json, os, sys; print(json.dumps({name: os.environ[name] for name in sys.argv[1:]}))"
    activated = _run(manager, "run", "-p", str(prefix), python, "-I", "-c", script, *_ACTIVATED)
    return Installation([python, "-I"], json.loads(activated.strip().splitlines()[-1]))


def _run(*command: str) -> str:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise FitError(
            f"`{Path(command[0]).name} {command[1]}` failed. {summarize_errors(done.stdout + done.stderr)} "
            "On Apple Silicon, for which conda-forge has no build of this PySR, leave out --conda."
        )
    return done.stdout
