"""The program of a `ChildProcess`: it calls the functions that it is asked to, and sends back what they give."""

import gc
import os
import pickle
import pkgutil
import signal
import sys
import time
from collections.abc import Iterator
from importlib import import_module
from multiprocessing.connection import Connection
from threading import Thread

from pipelines.base.errors import explain, unexpected
from pipelines.base.process_state import redacted_logging, safe_traceback
from pipelines.runtime.messages import Failed, Reply, Request, Returned, Yielded
from pipelines.runtime.supervisor import LOOK_EVERY_SECONDS


def load(module: str) -> None:
    import_module(module)


def _replies(message: bytes) -> Iterator[Reply]:
    try:
        request: Request = pickle.loads(message)
        value = pkgutil.resolve_name(request.function)(*request.arguments)
        if isinstance(value, Iterator):
            yield from map(Yielded, value)
            value = None
        yield Returned(value)
    except Exception as error:
        if expected := explain(error):
            yield Failed(expected, is_expected=True)
        else:
            print(safe_traceback(error), file=sys.stderr, flush=True)
            yield Failed(unexpected(error), is_expected=False)


def _end_with(supervisor: int) -> None:
    """In case it is killed too, and can't end us."""
    while os.getppid() == supervisor:
        time.sleep(LOOK_EVERY_SECONDS)
    os.killpg(0, signal.SIGKILL)


def serve(socket: int) -> None:
    gc.set_threshold(100_000)  # by default, collecting takes a quarter of the time to import our libraries
    Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
    os.set_inheritable(socket, False)
    caller = Connection(socket)
    try:
        with redacted_logging():
            while True:
                for reply in _replies(caller.recv_bytes()):
                    caller.send(reply)
    except (EOFError, ConnectionError):  # the caller has gone
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
