"""What Ctrl-C and a scheduler's SIGTERM do, at each stage of a command. Imported first, so it imports little."""

import os
import signal
from collections.abc import Callable

INTERRUPTED = 130
received = False


def exit_at_once() -> None:
    """Until a command starts, there is nothing to clean up."""
    _handle(lambda *_: os._exit(INTERRUPTED))


def unwind() -> None:
    """Raise KeyboardInterrupt, and remember it: a library that is being imported may turn it into another error."""

    def interrupt(*_: object) -> None:
        global received
        received = True
        raise KeyboardInterrupt

    _handle(interrupt)


def ignore() -> None:
    _handle(signal.SIG_IGN)


def _handle(handler: Callable[..., None] | signal.Handlers) -> None:
    signal.signal(signal.SIGTERM, handler)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as a shell starts its background jobs
        signal.signal(signal.SIGINT, handler)
