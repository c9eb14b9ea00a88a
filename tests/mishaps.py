"""Wrong clocks and interruptions."""

import time
from contextlib import contextmanager, suppress
from itertools import count

import pytest

from pipelines.storage.location import Location


@contextmanager
def clock_off_by(seconds):
    true_ns = time.time_ns
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: true_ns() + int(seconds * 1e9))
        patch.setattr(time, "time", lambda: true_ns() / 1e9 + seconds)
        yield


@contextmanager
def interrupted_at(write):
    """Just before that many files have been put in place."""
    move_in, writes = Location._move_in, count(1)

    def move_or_stop(place, file):
        if next(writes) >= write:
            raise KeyboardInterrupt
        move_in(place, file)

    with pytest.MonkeyPatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(Location, "_move_in", move_or_stop)
        yield
