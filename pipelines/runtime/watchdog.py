"""Turns waiting for ever, for nodes or for a free core, into an error."""

import os
import time

from pipelines.base.errors import RiskheadsError


def wait_seconds() -> float:
    return float(os.environ.get("RISKHEADS_WAIT_SECONDS", 1200))


class Watchdog:
    def __init__(self, waiting_for: str) -> None:
        self._waiting_for = waiting_for
        self.feed()

    def feed(self) -> None:
        self._deadline = time.monotonic() + wait_seconds()

    def check(self) -> None:
        if time.monotonic() > self._deadline:
            raise RiskheadsError(
                f"No progress in {wait_seconds():.0f} s while waiting for {self._waiting_for}.",
                "Check `ray status`; ask for fewer --workers, or raise RISKHEADS_WAIT_SECONDS.",
            )
