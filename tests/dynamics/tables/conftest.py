import pytest

from dynamics.table import read_table


@pytest.fixture
def read_text(tmp_path):
    """Return a function that writes `text` to table.csv and calls `read_table` on it with `options`."""

    def write_and_read(text, encoding="utf-8", **options):
        path = tmp_path / "table.csv"
        path.write_bytes(text.encode(encoding))
        return read_table(path, **options)

    return write_and_read
