import pickle

import pytest

from dynamics.runtime.deadline import Deadline


def test_pickled_deadline_keeps_remaining_time():
    unlimited, pending, expired = (pickle.loads(pickle.dumps(Deadline(budget))) for budget in (None, 1e6, 0))
    assert unlimited.get_remaining_seconds() is None and expired.expired
    assert pending.get_remaining_seconds() == pytest.approx(1e6, rel=1e-3)
