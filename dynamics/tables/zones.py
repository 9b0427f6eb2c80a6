"""The time zone of a table's dates: converts between its local time and UTC. Part of the saved format."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from zoneinfo import ZoneInfo

import numpy as np

from dynamics.errors import InputError

_EPOCH = np.datetime64(0, "us")
_SECOND = np.timedelta64(1, "s")
_SECONDS_PER_DAY = 86_400
_MIN_PERIOD_SECONDS = 14 * _SECONDS_PER_DAY  # daylight saving time does not revert sooner


@dataclass(frozen=True, order=True)
class OffsetPeriod:
    """Consecutive timestamps with one UTC offset. `first` and `last` are Unix times; all three are in seconds."""

    first: float
    last: float
    offset: int


@dataclass(frozen=True)
class TimeZone:
    """The UTC offsets that a table's dates have. With no `periods` the dates are naive.

    Without a `name`, the offset changes at an unknown time between two periods, and is constant beyond them all.
    """

    periods: tuple[OffsetPeriod, ...] = ()  # ascending
    name: str | None = None  # of the IANA database, from a DataFrame's column

    @staticmethod
    def from_offsets(utc_dates: np.ndarray, offsets_in_days: np.ndarray, name: str | None = None) -> TimeZone:
        seconds, offsets = (utc_dates - _EPOCH) / _SECOND, np.round(offsets_in_days * _SECONDS_PER_DAY).astype(int)
        order = np.lexsort((offsets, seconds))
        seconds, offsets = seconds[order], offsets[order]
        first_rows = np.flatnonzero(np.diff(offsets, prepend=np.nan) != 0)
        last_rows = np.flatnonzero(np.diff(offsets, append=np.nan) != 0)
        period_fields = seconds[first_rows].tolist(), seconds[last_rows].tolist(), offsets[first_rows].tolist()
        return TimeZone(tuple(map(OffsetPeriod, *period_fields)), None if name == "UTC" else name)

    @staticmethod
    def merge(zones: Sequence[TimeZone]) -> TimeZone:
        names = {zone.name for zone in zones}
        periods = sorted(period for zone in zones for period in zone.periods)
        return TimeZone(tuple(periods), names.pop() if len(names) == 1 else None)

    @property
    def is_naive(self) -> bool:
        return not self.periods

    @property
    def has_offsets(self) -> bool:
        """Whether local time can differ from UTC."""
        return self.name is not None or any(period.offset for period in self.periods)

    def is_valid(self) -> bool:
        """Return whether a deserialised zone has a known name and offsets of less than a day."""
        if self.name is not None:
            try:
                ZoneInfo(self.name)
            except (KeyError, ValueError, OSError):
                return False
        return all(abs(period.offset) < _SECONDS_PER_DAY for period in self.periods)

    def find_offsets(self, utc_dates: np.ndarray) -> np.ndarray:
        """Return the UTC offset at each date, as a timedelta. Between two periods, it is the earlier one's."""
        if self.name is not None:
            import pandas as pd  # slow to load, and an export does not need it

            local_dates = pd.DatetimeIndex(np.ravel(utc_dates), tz="UTC").tz_convert(self.name).tz_localize(None)
            return np.asarray(local_dates.to_numpy().reshape(np.shape(utc_dates)) - utc_dates).astype("m8[s]")
        if self.is_naive:
            return np.zeros(np.shape(utc_dates), "m8[s]")
        indices = np.searchsorted([period.first for period in self.periods], (utc_dates - _EPOCH) / _SECOND, "right")
        return np.asarray(np.array([period.offset for period in self.periods], "m8[s]")[np.maximum(indices - 1, 0)])

    def convert_to_utc(self, local_dates: np.ndarray) -> np.ndarray:
        """Return the UTC dates of `local_dates`. Raises InputError unless exactly one offset is valid for each."""
        if self.name is None:
            offsets = np.unique([period.offset for period in self.periods]).astype("m8[s]")
        else:
            day = np.timedelta64(1, "D")
            offsets = np.unique(self.find_offsets(np.r_[local_dates - day, local_dates + day]))
        is_possible = np.array([self._is_possible_offset(local_dates - offset, offset) for offset in offsets])
        is_undetermined = is_possible.sum(axis=0) != 1
        if is_undetermined.any():
            local_date = local_dates[is_undetermined.argmax()].item()
            choices = [local_date.replace(tzinfo=datetime.timezone(offset.item())).isoformat() for offset in offsets]
            raise InputError(
                f"{local_date} is ambiguous or does not exist, since the table's dates have several UTC offsets. "
                f"Write it with its offset, as {' or '.join(choices[:4])}."
            )
        return np.asarray(local_dates - offsets[is_possible.argmax(axis=0)])

    def _is_possible_offset(self, utc_dates: np.ndarray, offset: np.timedelta64) -> np.ndarray:
        """Return whether `offset` may apply at each date: in one of its periods, or in an adjacent gap."""
        if self.name is not None:
            return np.asarray(self.find_offsets(utc_dates) == offset)
        if self._has_concurrent_offsets():
            return np.ones(len(utc_dates), bool)
        seconds, is_possible = (utc_dates - _EPOCH) / _SECOND, np.zeros(len(utc_dates), bool)
        previous_ends = np.maximum.accumulate([-np.inf, *(period.last for period in self.periods[:-1])])
        next_starts = [*(period.first for period in self.periods[1:]), np.inf]
        for period, previous_end, next_start in zip(self.periods, previous_ends, next_starts, strict=True):
            if period.offset * _SECOND == offset:
                is_possible |= (period.first <= seconds) & (seconds <= period.last)
                is_possible |= (previous_end < seconds) & (seconds < next_start)
        return is_possible

    def _has_concurrent_offsets(self) -> bool:
        """Return whether rows from several zones interleave, as opposed to one zone that changes its offset."""
        last_time_by_offset: dict[int, float] = {}
        for previous, period in pairwise(self.periods):
            last_time_by_offset[previous.offset] = previous.last
            if period.offset != previous.offset:
                seconds_since_last_use = period.first - last_time_by_offset.get(period.offset, -np.inf)
                if period.first <= previous.last or seconds_since_last_use < _MIN_PERIOD_SECONDS:
                    return True
        return False


def format_timestamp(utc_date: datetime.datetime, zone: TimeZone | None) -> str:
    """Return the local time in ISO 8601, with its UTC offset if `zone` has offsets."""
    if zone is None or not zone.has_offsets:
        return utc_date.isoformat()
    offset = zone.find_offsets(np.array([utc_date], "M8[us]"))[0].item()
    return (utc_date + offset).replace(tzinfo=datetime.timezone(offset)).isoformat()
