import numpy as np
import pytest

from dynamics.statistics.metrics import compute_errors


def test_error_metrics_skip_nan_references():
    result = compute_errors([1, 5, 9], [4, np.nan, 5])
    assert (result.mae, result.mse, result.relative_l2) == pytest.approx((3.5, 12.5, 5 / 41**0.5))
