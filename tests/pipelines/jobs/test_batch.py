import os
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pinn
import pipelines
from dynamics.errors import InputError
from dynamics.runtime.workers import WorkerPool
from tests.simulated import build_chain_model, simulate_chain, simulate_table

MODEL = {"equations": {"x": "-k*x"}, "parameters": {"k": {}}}
RATES = {"=north": 0.2, "../<b>": 0.3, "east": 0.4}


def build_well_table(rates=RATES):
    t, noise = np.arange(12.0), np.random.default_rng(0).normal(0, 1e-3, 12)
    return pd.concat(pd.DataFrame({"well": name, "t": t, "x": np.exp(-k * t) + noise}) for name, k in rates.items())


def test_failed_group_does_not_stop_batch_and_rerun_reuses_unchanged_groups(run_cli, tmp_path):
    table, model, output_directory = tmp_path / "wells.csv", tmp_path / "model.toml", tmp_path / "out"
    model.write_text('[equations]\nx = "-k*x"\n[parameters]\nk = {}')
    table.write_text(
        build_well_table().to_csv(index=False) + "invalid,0,1\ninvalid,1,lost\ninvalid,2,0.5\ninvalid,3,0.4\n"
    )
    outcome = run_cli("batch", "fit", table, model, "--by", "well", "--out", output_directory, "--jobs", 1)
    assert outcome.exit_code == 1
    assert "invalid: " in outcome.stderr and "row 39, column 'x': 'lost'" in outcome.stderr
    summary = pd.read_csv(output_directory / "summary.csv")
    assert list(summary["group"]) == ["'=north", "../<b>", "east", "invalid"]
    assert list(summary["status"]) == ["converged"] * 3 + ["failed"]
    assert_allclose(summary["k"][:3], list(RATES.values()), atol=0.003)
    index_html = (output_directory / "index.html").read_text(encoding="utf-8")
    assert "../&lt;b&gt;" in index_html and f'href="{summary["folder"][1]}/report.html"' in index_html

    rerun_batch = partial(pipelines.batch, "fit", table, model=model, by="well", out=output_directory, jobs=1)
    assert rerun_batch().reused == tuple(RATES)
    (output_directory / summary["folder"][0] / "curves.csv").unlink()
    table.write_text(table.read_text().replace("east,3.0", "east,3.001"))
    assert rerun_batch().reused == ("../<b>",)
    assert rerun_batch().load("east").data.times[3] == 3.001
    build_well_table({"east": 0.4}).to_csv(table, index=False)
    assert (rerun_batch().reused, rerun_batch().reused, rerun_batch(seed=1).reused) == ((), ("east",), ())


def test_batch_creates_one_group_per_file_and_reports_unreadable_file(tmp_path):
    pd.DataFrame({"x": np.arange(20), "y": 3.0 * np.arange(20)}).to_csv(tmp_path / "a.csv", index=False)
    batch = pipelines.batch("distil", [tmp_path / "a.csv", tmp_path / "b.csv"], target="y", out=tmp_path, jobs=1)
    assert float(batch.load("a").equations["y"].subs("x", 2)) == pytest.approx(6)
    assert "Cannot read" in batch.failed["b"]


def test_date_format_is_inferred_from_all_groups(tmp_path):
    rows = [
        f"{name},{day:02}/03/2020,{0.5**day}"
        for name, first_day in (("a", 1), ("b", 11))
        for day in range(first_day, first_day + 6)
    ]
    (tmp_path / "a.csv").write_text("\n".join(["site,date,x", *rows]))
    batch = pipelines.batch("fit", tmp_path / "a.csv", model=MODEL, by="site", out=tmp_path, jobs=1)
    assert_allclose(batch.to_frame()["k"], np.log(2), rtol=1e-5)


def test_notes_appear_in_summary_and_index(tmp_path):
    model = {"equations": {"x": "-k*x", "<y>": "k*x"}, "parameters": {"k": {}}, "initial": {"<y>": 0}}
    batch = pipelines.batch("fit", build_well_table(), model=model, by="well", out=tmp_path, jobs=1)
    assert batch.to_frame()["notes"].str.contains("No column measures <y>").all()
    assert (tmp_path / "index.html").read_text(encoding="utf-8").count("No column measures &lt;y&gt;") == 1


def test_invalid_batch_options_raise_input_error(tmp_path):
    (tmp_path / "summary.csv").write_text("user content")
    for options, message in [
        ({"by": "well", "out": tmp_path}, "summary.csv is not part of a ratelaw batch"),
        ({"by": "wel"}, "Did you mean 'well'"),
        ({}, "with --by"),
        ({"by": "well", "target": "x"}, "do not suit fit"),
    ]:
        with pytest.raises(InputError, match=message):
            pipelines.batch("fit", build_well_table(), model=MODEL, **{"out": tmp_path / "new", **options})
    assert [path.name for path in tmp_path.iterdir()] == ["summary.csv"]


@pytest.mark.cluster
def test_worker_crash_does_not_affect_other_tasks():
    tasks = {"a": partial(abs, -1), "fatal": partial(os._exit, 1), "b": partial(abs, -2), "c": partial(abs, -3)}
    assert dict(WorkerPool(2).run_unordered(tasks)) == {"a": 1, "fatal": None, "b": 2, "c": 3}


@pytest.fixture
def cluster(tmp_path):
    """The address of a scheduler on loopback, and its two worker processes, which are not restarted if killed."""
    import distributed

    with distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as local_cluster:
        command = [
            sys.executable,
            "-m",
            "distributed.cli.dask_worker",
            local_cluster.scheduler_address,
            "--host",
            "127.0.0.1",
        ]
        options = ["--nthreads", "1", "--no-nanny", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        workers = [subprocess.Popen([*command, *options, "--local-directory", tmp_path]) for _ in range(2)]
        try:
            local_cluster.wait_for_workers(2, timeout=120)
            yield local_cluster.scheduler_address, workers
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


@pytest.mark.cluster
def test_parallel_batch_matches_serial_batch_after_worker_is_killed(cluster, tmp_path):
    address, workers = cluster
    run_batch = partial(
        pipelines.batch, "fit", build_well_table({f"w{k}": k / 20 for k in range(2, 10)}), model=MODEL, by="well"
    )

    def stop_first_worker(_, fraction):
        if 0 < fraction < 1 and workers[0].poll() is None:
            time.sleep(0.1)  # lets the worker start its next group
            workers[0].kill()

    serial = run_batch(out=tmp_path / "serial", jobs=1)
    for name, options in {"local": {"jobs": 2}, "dask": {"scheduler": address, "progress": stop_first_worker}}.items():
        batch = run_batch(out=tmp_path / name, **options)
        assert not batch.failed
        assert (batch.folder / "summary.csv").read_bytes() == (serial.folder / "summary.csv").read_bytes()
    assert workers[0].poll() is not None


@pytest.mark.cluster
def test_parallel_restarts_and_equation_searches_match_serial_results(cluster):
    data, model = simulate_chain(lambda t: 2, rows=12, noise=0.2), build_chain_model(k1={})
    series = simulate_table(
        lambda t, x, y: [-x / (0.5 + x), x / (0.5 + x) - 0.3 * y], {"x": 2, "y": 0}, np.linspace(0, 8, 80), 0.005
    )
    fit, discovery = pinn.fit(data, model), pipelines.identify(series, search="builtin")
    for worker_options in ({"jobs": 2}, {"scheduler": cluster[0]}):
        parallel_fit = pinn.fit(data, model, **worker_options)
        assert fit.minima[0].starts > 1 and parallel_fit.steps == fit.steps
        assert parallel_fit.constants == fit.constants
        assert pipelines.identify(series, search="builtin", **worker_options).evidence == discovery.evidence
