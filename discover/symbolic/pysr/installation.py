"""Whether PySR is set up, and how to start it. Reads one small file, and never touches the network."""

from __future__ import annotations

import os
import platform
from dataclasses import dataclass
from pathlib import Path

import msgspec
from platformdirs import user_data_path

from dynamics.errors import InputError, suggest_name

DIRECTORY_VARIABLE = "RATELAW_PYSR_DIR"
CONDA_ROUTE = (
    "The --conda route has no build for Apple Silicon."
    if (platform.system(), platform.machine()) == ("Darwin", "arm64")
    else "Behind a firewall, try `ratelaw setup-pysr --conda`."
)
HOW_TO_SET_UP = f"Run `ratelaw setup-pysr` once. {CONDA_ROUTE}"
_SEARCHES = ("auto", "builtin", "pysr")


@dataclass(frozen=True)
class Installation:
    """A Python that has run a PySR search: its command, and the environment variables that it needs."""

    command: list[str]
    variables: dict[str, str]

    @property
    def repair(self) -> str:
        """The pip route lives in the Python environment that set it up, so deleting our directory would not fix it."""
        if "CONDA_PREFIX" in self.variables:
            return f"To repair it, delete {get_directory() / 'env'} and run `ratelaw setup-pysr --conda`."
        return "To repair it, run `ratelaw setup-pysr` again."

    def record(self) -> None:
        draft = get_directory() / "installation.part"
        draft.write_bytes(msgspec.json.encode(self))
        draft.replace(get_directory() / "installation.json")


@dataclass(frozen=True)
class SearchPlan:
    """Which proposers run, and what to tell the user about that."""

    builtin: bool
    pysr: bool
    note: str | None = None


def get_directory() -> Path:
    chosen = os.environ.get(DIRECTORY_VARIABLE)
    return Path(chosen).expanduser().absolute() if chosen else user_data_path("ratelaw") / "pysr"


def find_installation() -> Installation | None:
    try:
        found = msgspec.json.decode((get_directory() / "installation.json").read_bytes(), type=Installation)
        return found if os.access(found.command[0], os.X_OK) else None
    except (OSError, ValueError, msgspec.DecodeError, LookupError):
        return None


def require_installation() -> Installation:
    if found := find_installation():
        return found
    raise InputError(f"PySR is not set up. {HOW_TO_SET_UP} `--search builtin` needs no set-up.")


def resolve_search(search: str) -> SearchPlan:
    """Turn the `search` option into a plan, or say how to set PySR up if it is asked for and missing."""
    if search not in _SEARCHES:
        raise InputError(f"search must be auto, builtin or pysr, not {search!r}.{suggest_name(str(search), _SEARCHES)}")
    if search == "builtin":
        return SearchPlan(builtin=True, pysr=False)
    if search == "pysr":
        require_installation()
        return SearchPlan(builtin=False, pysr=True)
    if find_installation():
        return SearchPlan(builtin=True, pysr=True)
    return SearchPlan(
        builtin=True, pysr=False, note=f"The search ran without PySR, which is not set up. {HOW_TO_SET_UP}"
    )
