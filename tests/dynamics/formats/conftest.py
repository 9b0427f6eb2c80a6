import shutil
from pathlib import Path

import pytest

DATA_DIRECTORY = Path(__file__).parents[3] / "data"


@pytest.fixture
def problem_path(tmp_path):
    """Copy the receptor example to `tmp_path`, and return the path of its PEtab manifest."""
    for file in DATA_DIRECTORY.glob("receptor*"):
        shutil.copy(file, tmp_path)
    return tmp_path / "receptor.yaml"
