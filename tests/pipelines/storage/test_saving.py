import errno
import io
import itertools
import json
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import pipelines
from dynamics.errors import InputError
from pipelines.report import render_report
from pipelines.storage.files import OUTPUT_FILES, write_files_atomically
from pipelines.storage.saving import check_output_directory, encode_result
from pipelines.text.frames import encode_csv

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "format-1"
ONE_POINT_BAND = {"value": [1], "low": [1], "high": [1]}
IMPORT_WRITER = f"from {write_files_atomically.__module__} import {write_files_atomically.__name__} as write_files"


@pytest.mark.parametrize("job", ["fit_output", "discover_output", "distil_output"])
def test_result_round_trips_through_load_and_save(request, job, tmp_path):
    output_directory = request.getfixturevalue(job)[0]
    loaded = pipelines.load(output_directory)
    pipelines.save(loaded, tmp_path)
    assert (tmp_path / "curves.csv").read_bytes() == (output_directory / "curves.csv").read_bytes()
    before, after = (
        json.loads(text) for text in ((output_directory / "result.json").read_bytes(), b"".join(encode_result(loaded)))
    )
    for name in (
        "data",
        "measurements",
        "curves",
        "dense_curves",
        "runs",
        "networks",
        "holdout",
        "model",
        "settings",
        "symbols",
    ):
        assert after[name] == before[name]


def test_networks_load_in_new_process(fit_output, discover_output):
    script = (
        "import sys, pipelines; fit, discovery = map(pipelines.load, sys.argv[1:]);"
        "print(fit.network('curve:k1').at(fit.data.times[9]).item(), fit.curves['k1'].value[9],"
        " discovery.network('slopes')([1.0]).item())"
    )
    stdout = subprocess.check_output([sys.executable, "-c", script, fit_output[0], discover_output[0]], text=True)
    rebuilt, saved, derivative = map(float, stdout.split())
    assert rebuilt == pytest.approx(saved, rel=1e-6)
    assert derivative == pytest.approx(0.15, rel=0.05)


def test_format_1_fit_and_discovery_load_and_simulate(tmp_path):
    fit, discovery = (pipelines.load(FORMAT_1_DIRECTORY / f"{kind}.json") for kind in ("fit", "discover"))
    assert float(fit.parameters["k"].formula.subs("t", 1)) == pytest.approx(0.7, rel=1e-3)
    assert_allclose(fit.network("curve:k").at([0, 2])[:, 0], [0.5, 0.9], rtol=1e-2)
    assert float(discovery.equations["x"].subs("x", 2)) == pytest.approx(-1, rel=1e-3)
    assert_allclose(discovery.network("slopes").simulate([1], [0, 2])[-1], np.exp(-1), rtol=1e-2)
    assert_allclose(fit.simulate([4, 5]).bands["x"].value, np.exp([-3.6, -5]), rtol=1e-3)
    assert_allclose(discovery.simulate([0, 2], start={"x": 3}).bands["x"].value, [3, 3 / np.e], rtol=1e-3)
    assert discovery.holdout.measurements["x"].errors.relative_l2 < 1e-3
    pipelines.save(fit, tmp_path)
    assert list(fit.to_frame().columns) == ["t", "x", "x_low", "x_high", "k", "k_low", "k_high"]


def test_format_1_keeps_inputs_doses_networks_curves_and_distilled_formulas(infusion_case):
    dose_result, free_curve_result, distil_result = (
        pipelines.load(FORMAT_1_DIRECTORY / f"{name}.json") for name in ("doses", "formless", "distil")
    )
    times = np.arange(13.0)
    assert_allclose(
        dose_result.simulate(times, run="b").bands["np"].value, infusion_case.truth(times, 2, 1, 0.5), atol=1e-5
    )
    band = free_curve_result.simulate([0, 2]).bands["x"]
    assert band.low[1] < np.exp(-1.4) < band.high[1] < 1.05 * band.low[1]
    assert float(distil_result.to_sympy()["y"].subs("x", 3)) == pytest.approx(18)


def test_format_1_keeps_open_terms_and_counts():
    open_term_result, count_result = (
        pipelines.load(FORMAT_1_DIRECTORY / f"{name}.json") for name in ("open-term", "counts")
    )
    assert float(open_term_result.parameters["flux"].formula.subs("G", 1.5)) == pytest.approx(1, rel=0.01)
    assert repr(open_term_result).startswith("flux(G) = ")
    daily_counts = count_result.simulate(count_result.data.times).bands["increase(I + R)"].value
    assert_allclose(daily_counts[1:], count_result.measurements["increase(I + R)"].predicted[1:], rtol=1e-5)
    assert "<figcaption>increase</figcaption>" not in render_report(count_result)


def test_long_array_round_trips_exactly(fit_output, tmp_path):
    result, long_array = pipelines.load(fit_output[0]), np.r_[np.random.default_rng(0).normal(size=30_000), np.nan]
    result = replace(result, data=replace(result.data, columns={"A": long_array[::-1]}))
    (tmp_path / "result.json").write_bytes(b"".join(encode_result(result)))
    assert_array_equal(pipelines.load(tmp_path).data.columns["A"], long_array[::-1])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.floats(allow_infinity=False), st.text('ab,"\n;é', min_size=1)), min_size=1, max_size=5))
def test_csv_round_trips_exactly(rows):
    frame = pd.DataFrame(rows, columns=["x", 'a,"b']).assign(y=1.5)
    parsed = pd.read_csv(io.BytesIO(b"".join(encode_csv(frame))))
    pd.testing.assert_frame_equal(parsed, frame, check_exact=True)


def test_csv_escapes_spreadsheet_formulas():
    frame = pd.DataFrame({"=a": ["@b", "c\r=d", "-1.5", None], "x": [-1.0, np.inf, 2, 3]})
    assert b"".join(encode_csv(frame)) == b"'=a,x\n'@b,-1.0\n\"c\n=d\",\n-1.5,2.0\n,3.0\n"


@pytest.mark.parametrize(
    "corrupt", [lambda text: text[:999], lambda text: text.replace(b"conv", b"\xff"), lambda _: b""]
)
def test_corrupt_json_is_rejected(tmp_path, corrupt):
    (tmp_path / "result.json").write_bytes(corrupt((FORMAT_1_DIRECTORY / "fit.json").read_bytes()))
    with pytest.raises(InputError, match="result.json is damaged.*again with a new directory"):
        pipelines.load(tmp_path)


def test_result_renders_in_notebook_and_converts_to_frame(fit_output, discover_output):
    fit, discovery = pipelines.load(fit_output[0]), pipelines.load(discover_output[0])
    assert "<math" in fit._repr_html_() and "<img" not in discovery._repr_html_()
    assert "<img" not in discovery.simulate()._repr_html_()
    constants = fit.to_frame("constants")
    assert constants.loc["k2", "low"] < 0.7 < constants.loc["k2", "high"]
    assert list(constants["of"]) == ["", "k1", "k1", "k1", "k1"]


def test_kill_during_write_keeps_old_files_and_stale_temporary_directory_is_removed(tmp_path):
    script = (
        f"import os, sys, pathlib; {IMPORT_WRITER};"
        "write_files(pathlib.Path(sys.argv[1]), {'a': b'new', 'b': (os.kill(os.getpid(), 9) for _ in 'x')})"
    )
    write_files_atomically(tmp_path, {"a": b"old", "b": b"old"})
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -9
    assert [(tmp_path / name).read_bytes() for name in "ab"] == [b"old", b"old"]
    for hidden_path in tmp_path.glob(".*"):
        os.utime(hidden_path, (0, 0))
    write_files_atomically(tmp_path, {"a": b"new", "b": b"new"})
    assert {path.name for path in tmp_path.iterdir()} - {".ratelaw.lock"} == {"a", "b"}


def read_output_files(directory):
    return {name: (directory / name).read_bytes() for name in OUTPUT_FILES if (directory / name).exists()}


@pytest.fixture(scope="module")
def file_sets():
    """The output files of two different results, each by file name."""
    return [
        {
            "result.json": (FORMAT_1_DIRECTORY / f"{kind}.json").read_bytes(),
            "curves.csv": kind.encode(),
            "report.html": kind.encode(),
        }
        for kind in ("fit", "distil")
    ]


# Arguments: the directory, the index of the file system operation before which to stop, and "kill" or "ctrl-c".
INTERRUPTED_WRITE_SCRIPT = f"""
import itertools, os, pathlib, pickle, sys
{IMPORT_WRITER}
steps, files = itertools.count(), pickle.load(sys.stdin.buffer)
def interrupt_at_step(event, _):
    if event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir") and next(steps) == int(sys.argv[2]):
        if sys.argv[3] == "kill":
            os.kill(os.getpid(), 9)
        raise KeyboardInterrupt
sys.addaudithook(interrupt_at_step)
write_files(pathlib.Path(sys.argv[1]), files)
"""


@pytest.mark.parametrize("interruption", ["kill", "ctrl-c"])
def test_interruption_at_any_step_of_saving_leaves_one_complete_result(tmp_path, file_sets, interruption):
    kinds = []
    for step in itertools.count():
        write_files_atomically(directory := tmp_path / str(step), file_sets[0])
        command = [sys.executable, "-c", INTERRUPTED_WRITE_SCRIPT, directory, str(step), interruption]
        exit_code = subprocess.run(command, input=pickle.dumps(file_sets[1]), capture_output=True).returncode
        remaining_files = read_output_files(directory)
        assert any(remaining_files.items() <= file_set.items() for file_set in file_sets)
        assert remaining_files in file_sets or (interruption == "kill" and "result.json" not in remaining_files)
        check_output_directory(shutil.copytree(directory, tmp_path / f"copy{step}"))
        kinds.append(pipelines.load(directory).kind)
        assert read_output_files(directory) == file_sets[kinds[-1] == "distil"]
        write_files_atomically(directory, file_sets[0])
        assert read_output_files(directory) == file_sets[0]
        if not exit_code:
            break
    assert kinds[0] == "fit" and kinds.count("distil") > 6


def test_concurrent_writers_leave_one_complete_result(tmp_path, file_sets):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for _ in range(30):
            list(pool.map(write_files_atomically, [tmp_path] * 4, file_sets * 2))
            assert read_output_files(tmp_path) in file_sets


@pytest.mark.parametrize("name", OUTPUT_FILES)
def test_locked_file_preserves_old_and_new_result(tmp_path, file_sets, monkeypatch, name):
    write_files_atomically(tmp_path, file_sets[0])
    original_replace = Path.replace

    def replace_unless_locked(source, target):
        if tmp_path / name in (source, target):
            raise PermissionError(errno.EACCES, "In use by another process", name)
        return original_replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    with pytest.raises(InputError, match=f"{name}.*Close any program"):
        write_files_atomically(tmp_path, file_sets[1])
    assert [read_output_files(directory) for directory in (tmp_path, *tmp_path.glob("unsaved-*"))] == file_sets


def test_full_disk_leaves_previous_result_unchanged(fit_output, distil_output, tmp_path, monkeypatch):
    output_directory = shutil.copytree(fit_output[0], tmp_path / "out")
    before = {path: path.read_bytes() for path in output_directory.iterdir()}
    allowed_writes = iter(range(2))

    def raise_when_disk_is_full(_):
        if next(allowed_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_when_disk_is_full)
    with pytest.raises(OSError, match="No space"):
        pipelines.save(pipelines.load(distil_output[0]), output_directory)
    assert {path: path.read_bytes() for path in output_directory.iterdir()} == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "has format 2"),
        ({"equations": {"x": "__import__('os').getpid()"}}, "not a ratelaw result"),
        ({"equations": {"x": 3}}, "not a ratelaw result"),
        ({"status": "fine"}, "not a ratelaw result"),
        ({"measurements": {}}, "damaged.*measurements"),
        ({"curves": {"x": ONE_POINT_BAND}}, "damaged"),
        ({"dense_curves": {"k": {"times": [0, 1], "band": ONE_POINT_BAND, "formula": None}}}, "damaged.*dense_curves"),
        ({"runs": [{"name": "1", "times": [0, 1], "start": {}, "states": {}, "predicted": {"x": [1]}}]}, "its `runs`"),
        ({"model": {"inputs": []}}, "damaged.*model"),
        ({"model": {"parameters": {"k1": {"min": []}}}}, "damaged.*model"),
        ({"symbols": {}}, "damaged.*equations"),
        ({"system": {"slopes": {"x": "y"}, "observed": {}, "constants": [], "courses": []}}, "damaged.*system"),
    ],
)
def test_inconsistent_result_is_rejected(tmp_path, change, message):
    saved = json.loads((FORMAT_1_DIRECTORY / "fit.json").read_bytes())
    (tmp_path / "result.json").write_text(json.dumps(saved | change))
    with pytest.raises(InputError, match=message):
        pipelines.load(tmp_path)
