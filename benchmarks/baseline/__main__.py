"""Rerun the recorded baseline, or any part of it, and list what changed. Needs ../shared.

    python -m benchmarks.baseline                        # every case, which takes hours
    python -m benchmarks.baseline odebench laboratory/plain   # the cases whose identifiers match these patterns
    python -m benchmarks.baseline --sample               # the fixed sample that .ci/run checks
    python -m benchmarks.baseline measured --update      # also replace their records

The exit code is 1 if a case passes fewer checks than its record, unless --update is given.
"""

import argparse
import os
import re
import sys
import time
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

from benchmarks.baseline.outcomes import Record, list_changes, load_records, save_record

SAMPLE_FILE = Path(__file__).with_name("sample.txt")
SHARED_DIRECTORY = Path(__file__).parents[3] / "shared"


def get_cpu_seconds():
    """Return the CPU time of this process and its terminated children."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def select_cases(cases, patterns, is_sample):
    identifiers = SAMPLE_FILE.read_text().split() if is_sample else list(cases)
    if patterns:
        identifiers = [name for name in identifiers if any(re.search(pattern, name) for pattern in patterns)]
    return {identifier: cases[identifier] for identifier in identifiers}


def run_cases(cases, records, should_update):
    """Print each case with its changes, and return the identifiers of those that pass fewer checks."""
    regressions, changed_count, total_seconds, recorded_seconds = [], 0, 0.0, 0.0
    for identifier, run_case in cases.items():
        start_seconds = get_cpu_seconds()
        record = Record(identifier, run_case(), round(get_cpu_seconds() - start_seconds, 1))
        previous = records.get(identifier)
        line = f"{identifier}: {record.outcome.pass_count} of {record.outcome.check_count}, {record.cpu_seconds} s"
        changes = list_changes(previous.outcome, record.outcome) if previous else ["no record"]
        if previous:
            line += f" (recorded: {previous.cpu_seconds} s)"
            total_seconds += record.cpu_seconds
            recorded_seconds += previous.cpu_seconds
            if record.outcome.pass_count < previous.outcome.pass_count:
                regressions.append(identifier)
        changed_count += bool(changes)
        print(line, *changes, sep="\n    ", flush=True)
        if should_update:
            save_record(record)
    print(f"\nCases: {len(cases)}, changed: {changed_count}, regressed: {', '.join(regressions) or 'none'}.")
    print(f"CPU time of the cases with a record: {total_seconds:.0f} s, recorded: {recorded_seconds:.0f} s.")
    return regressions


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", metavar="REGEX", help="select the cases whose identifiers match")
    parser.add_argument("--sample", action="store_true", help="only the cases in sample.txt")
    parser.add_argument("--missing", action="store_true", help="only the cases that have no record")
    parser.add_argument("--update", action="store_true", help="save each outcome as its case's record")
    options = parser.parse_args()
    if not SHARED_DIRECTORY.is_dir():
        parser.error(f"the suites are read from {SHARED_DIRECTORY}, which does not exist")
    from benchmarks.baseline.cases import build_cases

    records, cases = load_records(), select_cases(build_cases(), options.patterns, options.sample)
    if not cases:
        parser.error("no case matches; the identifiers are in benchmarks/baseline/records")
    if options.missing:
        cases = {identifier: case for identifier, case in cases.items() if identifier not in records}
    regressions = run_cases(cases, records, options.update)
    sys.exit(bool(regressions) and not options.update)


main()
