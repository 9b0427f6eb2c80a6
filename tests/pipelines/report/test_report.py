import shutil
from dataclasses import replace

import numpy as np
import pytest
import sympy as sp
from playwright.sync_api import expect, sync_playwright

import pipelines
from dynamics.results.record import ConservedTotal, RivalSystem
from dynamics.statistics.estimates import Band
from pipelines.report import render_report
from pipelines.text.typesetting import LatexFormatter, format_estimate, format_plain_text

OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or pytest.skip("chromium is not on the path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=OFFLINE_FLAGS)


@pytest.fixture
def open_report(browser):
    """Yield a function that opens a report offline. On teardown, assert that it caused no request, error or dialog."""
    page = browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"]).new_page()
    unexpected_events = []
    page.on("request", lambda request: request.url.endswith("report.html") or unexpected_events.append(request.url))
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda payload: unexpected_events.append(payload))
    yield lambda directory: page.goto((directory / "report.html").as_uri()) and page
    assert unexpected_events == []


@pytest.mark.parametrize("job", ["fit_output", "discover_output", "distil_output"])
def test_formula_is_in_initial_viewport_and_all_images_load(request, open_report, job):
    page = open_report(request.getfixturevalue(job)[0])
    expect(page.locator(".headline math").first).to_be_in_viewport()
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) >= 3
    assert min(widths) > 0
    assert "\\" not in "".join(page.locator("math").all_text_contents())  # no LaTeX was left unconverted
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_copy_button_copies_formula_at_full_precision(open_report, fit_output):
    page = open_report(fit_output[0])
    page.get_by_role("button", name="Copy text").first.click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert f'"formula": "{copied}"' in (fit_output[0] / "result.json").read_text(encoding="utf-8")


def test_markup_in_names_is_escaped(open_report, discover_output):
    output_directory, stdout, name = discover_output
    page = open_report(output_directory)
    assert page.locator("figcaption").first.text_content() == name
    assert page.locator("img:not([src^='data:'])").count() == 0
    assert name in stdout


def test_warnings_appear_in_report_and_summary(fit_output):
    result = pipelines.load(fit_output[0])
    unidentified_curve = replace(
        result.parameters["k1"], formula=None, confounded_with=("k2",), uninformed=((1.2, 1.5),)
    )
    result = replace(result, status="out-of-budget", parameters={"k1": unidentified_curve})
    for text in (render_report(result), " ".join(repr(result).split())):
        for expected_text in (
            "no short formula holds",
            "confounded with k2",
            "from t = 1.2 to t = 1.5",
            "Stopped early",
        ):
            assert expected_text in text


def test_report_shows_alternative_systems_conserved_totals_and_next_experiment(discover_output):
    output_directory, _, name = discover_output
    result = pipelines.load(output_directory)
    (x,) = result.equations[name].free_symbols
    alternative, total = RivalSystem({name: 0.4321 * x}, 1.5), ConservedTotal(x, (1.25, 2.5))
    page = render_report(replace(result, rival_systems=(alternative,), conserved=(total,), next_start={name: 3.75}))
    for expected_text in ("0.4321", "1.5 nats behind", "1.25, 2.5", "= 3.75"):
        assert expected_text in page


def test_report_of_large_result_is_under_5_mb(fit_output):
    result = pipelines.load(fit_output[0])
    times = np.linspace(0, 1, 20_000)
    noise = np.random.default_rng(0).normal(size=len(times))
    series = {f"x{index}": noise for index in range(20)}
    band = Band(noise, noise - 1, noise + 1)
    large_result = replace(
        result,
        data=replace(result.data, times=times, run_index=np.zeros(len(times), int)),
        measurements=dict.fromkeys(series, replace(result.measurements["A"], data=noise, predicted=0 * noise)),
        dense_curves={"k1": replace(result.dense_curves["k1"], times=times, band=band, formula=noise)},
        runs=(replace(result.runs[0], times=times, states=series, predicted=series, bands={}, with_formulas=series),),
    )
    assert len(render_report(large_result).encode()) < 5e6


def test_formulas_and_estimates_are_rounded_for_display():
    t, beta, k1, local_rate = sp.symbols("t beta k1 local_rate")
    assert format_plain_text(1.23456789 * t**2 + 1e-7) == "1.2346*t^2 + 1e-7"
    assert LatexFormatter().format_rounded(beta * k1 * local_rate) == r"\beta\,k_{1}\,\mathrm{local\ rate}"
    assert [format_estimate(0.5, 0.0012), format_estimate(1234567, 54321), format_estimate(2.0, None)] == [
        "0.5000",
        "1.235e6",
        "2",
    ]
