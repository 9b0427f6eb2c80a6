import pytest


@pytest.fixture(scope="session", autouse=True)
def isolate_pysr_installation(request, tmp_path_factory):
    """Hide the developer's PySR installation, so that only `pytest -m pysr` ever starts Julia."""
    with pytest.MonkeyPatch.context() as patch:
        if not any(item.get_closest_marker("pysr") for item in request.session.items):
            patch.setenv("RATELAW_PYSR_DIR", str(tmp_path_factory.mktemp("no-pysr")))
        yield
