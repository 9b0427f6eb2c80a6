"""Separate the occasions of one subject, and the subjects that share an ID, in a table of dose records."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from dynamics.errors import InputError
from dynamics.tables.cells import fold_name
from dynamics.tables.columns import Columns, normalize_cells
from dynamics.tables.data_items import find_item_columns
from dynamics.tables.sheet import Sheet

_HOURS_PER_DAY = 24


@dataclass(frozen=True)
class DoseRecords:
    """A table's rows in file order.

    The arguments `runs` and `parts` hold one index or label per row. `parts` is a candidate subdivision of the runs.
    """

    sheet: Sheet
    times: np.ndarray
    is_dose: np.ndarray
    endpoints: np.ndarray  # equal for the rows that measure the same quantities

    @classmethod
    def from_sheet(cls, sheet: Sheet, columns: Columns, keys: pd.DataFrame, dose_columns: list[str]) -> DoseRecords:
        """`keys` has the column `time` and, for a long table, `series`."""
        times = keys["time"].to_numpy()
        signature = sheet.cells.isna()
        for name in columns.values:  # in the parsed values, "." is missing too
            signature[name] = np.isnan(columns.values[name])
        for name in find_item_columns(columns.names, "DVID", "CMT", "EVID"):
            signature[name] = pd.factorize(sheet.cells[name])[0]
        series = np.asarray(keys.get("series", np.zeros(len(keys))))
        endpoints = signature.groupby([series, *signature.columns]).ngroup().to_numpy()
        is_dose = np.zeros(len(times), bool)
        for name in dose_columns:
            if name in columns.values:  # a column with an invalid cell is reported once a model reads it
                is_dose |= np.nan_to_num(columns.values[name]) != 0
        return cls(sheet, times, is_dose, endpoints)

    def has_repeated_samples(self, runs: np.ndarray) -> bool:
        keys = pd.DataFrame({"run": runs, "time": self.times, "endpoint": self.endpoints})
        return bool(keys[~self.is_dose].duplicated().any())

    def has_simultaneous_doses(self, runs: np.ndarray) -> bool:
        return bool(pd.DataFrame({"run": runs, "time": self.times})[self.is_dose].duplicated().any())

    def has_overlapping_parts(self, runs: np.ndarray, parts: np.ndarray) -> bool:
        """Return whether, in some run, the rows with one value of `parts` start before those of another end."""
        summary = self._summarize_parts(runs, parts).sort_values(["start", "end"])
        previous_end = summary.groupby("run")["end"].cummax().groupby("run").shift()
        return bool((summary["start"] < previous_end).any())

    def has_time_reset_between_parts(self, runs: np.ndarray, parts: np.ndarray) -> bool:
        """Return whether time goes back between two blocks of a run that are dosed, sampled and differ in `parts`."""
        for blocks in self._find_blocks(runs):
            complete_blocks = [rows for rows in blocks if self._is_complete(rows) and np.ptp(self.times[rows]) > 0]
            for earlier, later in pairwise(complete_blocks):
                if parts[later[0]] != parts[earlier[-1]] and self.times[later[0]] < self.times[earlier[-1]]:
                    return True
        return False

    def has_restarting_parts(self, runs: np.ndarray, parts: np.ndarray) -> bool:
        """Return whether `parts` divides runs into dosed and sampled parts, two of which are first dosed together."""
        summary = self._summarize_parts(runs, parts).reset_index()
        subdivided = summary[summary["run"].duplicated(keep=False)]
        is_complete = subdivided[["first_dose", "first_sample"]].notna().all(axis=None)
        return bool(is_complete and subdivided.duplicated(["run", "first_dose"]).any())

    def has_undosed_part(self, runs: np.ndarray, parts: np.ndarray) -> bool:
        """Return whether `parts` separates some rows of a run from all of that run's doses."""
        is_dosed = self._summarize_parts(runs, parts)["first_dose"].notna()
        return bool((is_dosed.groupby("run").nunique() > 1).any())

    def is_row_type_label(self, labels: np.ndarray) -> bool:
        """Return whether `labels` only give the type of each row, so that no label has both a dose and a sample."""
        return not self.is_dose.all() and set(labels[self.is_dose]).isdisjoint(labels[~self.is_dose])

    def _summarize_parts(self, runs: np.ndarray, parts: np.ndarray) -> pd.DataFrame:
        frame = pd.DataFrame({"run": runs, "part": parts, "time": self.times})
        frame = frame.assign(dose=frame["time"].where(self.is_dose), sample=frame["time"].mask(self.is_dose))
        return frame.groupby(["run", "part"]).agg(
            start=("time", "min"), end=("time", "max"), first_dose=("dose", "min"), first_sample=("sample", "min")
        )

    def count_restarts(self, runs: np.ndarray) -> np.ndarray:
        """Return for each row how often its run has restarted: with new samples, and a dose at its first dose time."""
        counts = np.zeros(len(runs), int)
        for blocks in self._find_blocks(runs):
            restart_count, first_dose_time = 0, None
            for rows in blocks:
                if self._is_complete(rows):
                    dose_time = self.times[rows[self.is_dose[rows]][0]]
                    if first_dose_time is None:
                        first_dose_time = dose_time
                    elif dose_time == first_dose_time:
                        restart_count += 1
                counts[rows] = restart_count
        return counts

    def check_occasions(self, runs: np.ndarray, run_columns: list[str], *, allow_overlap: bool) -> None:
        """Raise InputError if a run holds occasions that start together or, unless `allow_overlap`, overlap in time."""
        for name in find_item_columns(self.sheet.cells.columns, "OCC"):
            parts = pd.factorize(self.sheet.cells[name].ffill())[0]
            is_overlapping = not allow_overlap and self.has_overlapping_parts(runs, parts)
            if is_overlapping or self.has_restarting_parts(runs, parts):
                run_flags = " ".join(f'--run "{column}"' for column in run_columns) or "--run none"
                raise InputError(
                    f"{self.sheet.source}: the occasions under {name!r} overlap in time. If each starts afresh, add "
                    f'--run "{name}" to the run columns. If time runs on, pass {run_flags}, or remove the column.'
                )

    def check_blocks(self, runs: np.ndarray, run_columns: list[str]) -> None:
        """Raise InputError if a later block of a run could either continue it or be another subject."""
        occasions = self.sheet.cells[find_item_columns(self.sheet.cells.columns, "OCC")].astype(str).to_numpy()
        for first_block, *later_blocks in self._find_blocks(runs):
            if not self._is_complete(first_block):
                continue
            for rows in later_blocks:
                is_same_occasion = (occasions[rows[0]] == occasions[first_block[-1]]).all()
                is_adjacent = runs[rows[0] - 1] == runs[rows[0]]
                if is_same_occasion and is_adjacent and not self.is_dose[rows].any():  # as with a second assay
                    continue
                is_reused = is_same_occasion and self._is_complete(rows) and not is_adjacent
                if is_reused or self._is_resampled(first_block, rows):
                    run_flags = " ".join(f'--run "{name}"' for name in run_columns)
                    raise InputError(
                        f"{self.sheet.source}, row {self.sheet.cells.index[rows[0]]}: this {'/'.join(run_columns)} "
                        "already has doses and samples in earlier rows. If these rows are another subject or "
                        f"occasion, give them their own label. If they share the earlier doses, pass {run_flags}."
                    )

    def _is_resampled(self, first_block: np.ndarray, later_block: np.ndarray) -> bool:
        """Return whether `later_block` samples the period of `first_block` again, in at least two rows."""
        first_samples = first_block[~self.is_dose[first_block]]
        later_samples = later_block[~self.is_dose[later_block]]
        times = self.times[later_samples[np.isin(self.endpoints[later_samples], self.endpoints[first_samples])]]
        first_times = self.times[first_samples]
        if np.count_nonzero(times <= first_times[-1]) < 2:
            return False
        return bool(times[0] <= np.median(first_times) and times[-1] > first_times[0])

    def _is_complete(self, rows: np.ndarray) -> bool:
        """Return whether the row indices `rows` include both a dose and a sample."""
        return bool(self.is_dose[rows].any() and not self.is_dose[rows].all())

    def _find_blocks(self, runs: np.ndarray) -> list[list[np.ndarray]]:
        """Return each run's blocks: the indices of adjacent rows whose times do not decrease."""
        codes = pd.factorize(runs)[0]
        block_starts = np.flatnonzero((np.diff(codes) != 0) | (np.diff(self.times) < 0)) + 1
        blocks: list[list[np.ndarray]] = [[] for _ in range(codes.max() + 1)]
        for rows in np.split(np.arange(len(codes)), block_starts):
            blocks[codes[rows[0]]].append(rows)
        return blocks

    def check_dates(self, runs: np.ndarray, column_names: list[str], time_column: str) -> None:
        """Raise InputError if `time_column` is a time of day, to which a date among `column_names` must be added."""
        order = np.argsort(runs, kind="stable")
        is_same_run = runs[order][1:] == runs[order][:-1]
        is_clock_time = any(":" in text for text in normalize_cells(self.sheet.cells[time_column].head(1)))
        starts_after_zero = pd.Series(self.times).groupby(runs).min().min() > 0
        is_time_of_day = starts_after_zero and (is_clock_time or self.times.max() < _HOURS_PER_DAY)
        date_columns = find_item_columns(column_names, "DATE")
        for name in date_columns + [name for name in column_names if fold_name(name) == "day"]:
            dates = pd.factorize(self.sheet.cells[name].ffill())[0]
            is_new_day = is_same_run & (np.diff(dates[order]) != 0)
            is_misread = is_new_day & (np.diff(self.times[order]) < 0)
            if is_time_of_day and name in date_columns:
                is_misread = is_new_day
            if is_misread.any():
                raise InputError(
                    f"{self.sheet.source}, row {self.sheet.cells.index[order[1:][is_misread][0]]}: {name!r} changes, "
                    f"and {time_column!r} may not include it. Write dates like 2020-03-31 with times like 08:30, or "
                    f"give the elapsed time and remove {name!r}. If each day is an occasion, add it to --run."
                )
