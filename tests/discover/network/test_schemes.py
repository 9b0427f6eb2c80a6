import numpy as np
import pytest

from discover.network.schemes import SCHEMES, Scheme
from dynamics.errors import InputError

ALL_SCHEMES = [Scheme(family, steps) for family in SCHEMES for steps in range(1, 6)]


def build_single_run_stencils(scheme, times):
    return scheme.stencils(times, np.zeros(len(times), int))


@pytest.mark.parametrize(
    ("family", "steps", "alpha", "beta"),
    [
        ("adams-moulton", 1, [-1, 1], [1 / 2, 1 / 2]),
        ("adams-moulton", 3, [0, 0, -1, 1], np.array([1, -5, 19, 9]) / 24),
        ("adams-bashforth", 1, [-1, 1], [1, 0]),
        ("adams-bashforth", 4, [0, 0, 0, -1, 1], np.array([-9, 37, -59, 55, 0]) / 24),
        ("bdf", 2, [1 / 2, -2, 3 / 2], [0, 0, 1]),
        ("bdf", 5, np.array([-12, 75, -200, 300, -300, 137]) / 60, [0, 0, 0, 0, 0, 1]),
    ],
)
def test_uniform_steps_give_standard_coefficients(family, steps, alpha, beta):
    stencils = build_single_run_stencils(Scheme(family, steps), 0.5 * np.arange(9))
    assert stencils.alpha[-1] == pytest.approx(alpha, abs=1e-11)
    assert stencils.beta[-1] / 0.5 == pytest.approx(beta, abs=1e-11)


@pytest.mark.parametrize("scheme", ALL_SCHEMES, ids=str)
def test_truncation_error_has_scheme_order_on_nonuniform_steps(scheme):
    widths = np.random.default_rng(0).uniform(0.5, 1.5, 8)

    def compute_truncation_error(step):
        times = step * (np.cumsum(widths) - widths.sum() / 2)
        stencils = build_single_run_stencils(scheme, times)
        residuals = (stencils.matrix(stencils.alpha) - stencils.matrix(stencils.beta)) @ np.exp(times)
        return np.abs(residuals).max() / step

    assert np.log2(compute_truncation_error(0.08) / compute_truncation_error(0.04)) == pytest.approx(
        scheme.order, abs=0.25
    )


@pytest.mark.parametrize("scheme", ALL_SCHEMES, ids=str)
def test_stencils_do_not_span_runs(scheme):
    runs = np.repeat([0, 1, 2], [6, 9, 7])
    stencils = scheme.stencils(np.concatenate([np.arange(6.0), np.arange(9.0), np.arange(7.0)]), runs)
    assert len(stencils.nodes) == len(runs) - 3
    assert not np.ptp(runs[stencils.nodes], axis=1).any()


def test_only_multistep_adams_moulton_has_warning():
    assert [(scheme.family, scheme.steps) for scheme in ALL_SCHEMES if scheme.warning] == [
        ("adams-moulton", steps) for steps in range(2, 6)
    ]


def test_invalid_scheme_raises_input_error():
    with pytest.raises(InputError, match="Did you mean 'adams-moulton'"):
        Scheme("adams_molton")
    with pytest.raises(InputError, match="from 1 to 5"):
        Scheme("bdf", 6)
