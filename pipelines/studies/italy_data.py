"""Italy's COVID-19 counts: from the user's file, or downloaded once."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path

import pooch
from platformdirs import user_cache_path

from dynamics.errors import InputError
from dynamics.table import Table, read_table

FILE_NAME = "dpc-covid19-ita-andamento-nazionale.csv"
DOWNLOAD_URL = f"https://raw.githubusercontent.com/pcm-dpc/COVID-19/master/dati-andamento-nazionale/{FILE_NAME}"
_END_DATE = "2020-12-12"  # exclusive: the paper's data end on the day before
_DOWNLOAD_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Source:
    credit: str
    columns: tuple[str, ...]
    observe: dict[str, str]  # I counts those infected now, and R those who have recovered or died


SOURCES = (
    Source(
        "Dipartimento della Protezione Civile, github.com/pcm-dpc/COVID-19 (CC BY 4.0)",
        ("totale_positivi", "dimessi_guariti", "deceduti"),
        {"I": "totale_positivi", "R": "dimessi_guariti + deceduti"},
    ),
    Source(
        "Johns Hopkins University CSSE",
        ("Confirmed", "Recovered", "Deaths"),
        {"I": "Confirmed - Recovered - Deaths", "R": "Recovered + Deaths"},
    ),
)


def load_counts(path: str | None) -> tuple[Table, Source]:
    """Return the rows before _END_DATE. If `path` is None, download the Civil Protection's table, and cache it."""
    if path is not None:
        return _read_counts(Path(path))
    advice = f"Save {DOWNLOAD_URL} some other way, and pass it with --data {FILE_NAME}."
    pooch.get_logger().setLevel(logging.WARNING)  # pooch would recommend a checksum, but the file is still revised
    try:
        downloader = pooch.HTTPDownloader(timeout=_DOWNLOAD_TIMEOUT_SECONDS)
        cached_path = Path(
            pooch.retrieve(DOWNLOAD_URL, None, FILE_NAME, user_cache_path("ratelaw"), downloader=downloader)
        )
    except OSError as error:
        raise InputError(f"Cannot download Italy's counts ({type(error).__name__}). {advice}") from None
    try:
        return _read_counts(cached_path)
    except InputError:
        cached_path.unlink()  # an invalid response, such as a captive portal's page, must not stay in the cache
        raise InputError(f"The download was not Italy's table. {advice}") from None


def _read_counts(path: Path) -> tuple[Table, Source]:
    table = read_table(path)
    for source in SOURCES:
        if table.origin is not None and len(table.run_names) == 1 and all(map(table.resolve, source.columns)):
            is_in_range = table.times < table.parse_time(_END_DATE)
            if is_in_range.sum() < 10:
                raise InputError(f"{path} has too few rows before {_END_DATE}. For later dates, use `ratelaw fit`.")
            return table.take(is_in_range), source
    layouts = " or ".join(", ".join(source.columns) for source in SOURCES)
    raise InputError(
        f"{path} must hold Italy alone, with dates and the columns {layouts}. For others, use `ratelaw fit`."
    )
