"""The example tables and model files that ship with the package."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass
from pathlib import Path

from dynamics.errors import InputError, suggest_name

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The data are inside the package in a wheel, and next to it in a checkout.
DATA_DIRECTORY = (
    _PACKAGE_DIRECTORY / "data" if (_PACKAGE_DIRECTORY / "data").is_dir() else _PACKAGE_DIRECTORY.parent / "data"
)


@dataclass(frozen=True)
class Example:
    """An entry of examples.toml, whose keys are the field names."""

    about: str
    files: list[str]
    command: str


def load_examples() -> dict[str, Example]:
    entries = tomllib.loads((DATA_DIRECTORY / "examples.toml").read_text(encoding="utf-8"))
    return {name: Example(**entry) for name, entry in entries.items()}


def copy_example(name: str, directory: Path) -> Example:
    """Copy the files of the example `name` into `directory`, unless one exists there with different content."""
    examples = load_examples()
    if name not in examples:
        raise InputError(f"There is no example {name!r}.{suggest_name(name, examples)} Choose: {', '.join(examples)}.")
    contents = {directory / file: (DATA_DIRECTORY / file).read_bytes() for file in examples[name].files}
    for path, content in contents.items():
        if path.exists() and path.read_bytes() != content:
            raise InputError(f"{path} exists and differs from the example. Move it, or use another directory.")
    for path, content in contents.items():
        path.write_bytes(content)
    return examples[name]
