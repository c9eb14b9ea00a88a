"""A supervised child process, in which all our use of Ray happens.

Ray sets signal handlers, reads and writes the environment, and allows one connection a process. In a child with its own
environment and process group, none of that reaches the caller, who may have a Ray of their own.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import cloudpickle

from pipelines.base.errors import RiskheadsError
from pipelines.runtime.messages import Failed, Reply, Request, Returned, Yielded
from pipelines.runtime.scratch_folder import ScratchFolder
from pipelines.storage.log import Log

SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))
TICK_SECONDS = 0.5
Tick = Callable[[], None]  # called now and then during a wait; it may raise to end it


class ChildProcess:
    """A call that fails or is abandoned ends the process, and all that it started. `folder` goes with it."""

    def __init__(
        self, env: Mapping[str, str], folder: ScratchFolder, log: Log, on_crash: Callable[[], None] = lambda: None
    ) -> None:
        self.folder, self.has_ended = folder.path, False
        self._log, self._on_crash, self._unanswered = log, on_crash, 0
        self._connection, theirs = Pipe()
        socket = str(theirs.fileno())
        child = [sys.executable, "-P", "-m", "pipelines.runtime.child_main", socket]
        with theirs, folder.lock, log.open() as output:
            self._supervisor = subprocess.Popen(
                [sys.executable, "-I", "-S", SUPERVISOR, str(os.getpid()), folder.path, socket, *child],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env={**env, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                pass_fds=[theirs.fileno(), folder.lock.fileno()],
                start_new_session=True,  # Ctrl-C is for the caller to act on
            )

    def begin(self, function: str, *arguments: object) -> None:
        """Have it make a call, while the caller goes on."""
        with self._ending_on_failure():
            self._send(function, *arguments)
            self._unanswered += 1

    def call(self, function: str, *arguments: object, tick: Tick = lambda: None) -> Any:
        with self._ending_on_failure():
            self._ask(function, arguments, tick)
            return self._receive(tick).value

    def stream(self, function: str, *arguments: object, tick: Tick = lambda: None) -> Generator[Any, None, None]:
        """For a `function` that returns an iterator."""
        with self._ending_on_failure():
            self._ask(function, arguments, tick)
            while isinstance(reply := self._receive(tick), Yielded):
                yield reply.value

    def close(self) -> None:
        """Returns once every process has gone."""
        if not self.has_ended:
            self.has_ended = True
            self._supervisor.communicate(b"stop")
            self._connection.close()

    def _ask(self, function: str, arguments: tuple[object, ...], tick: Tick) -> None:
        while self._unanswered:
            self._receive(tick)
            self._unanswered -= 1
        self._send(function, *arguments)

    def _send(self, function: str, *arguments: object) -> None:
        # cloudpickle, since a head that a script or a notebook defines can't be imported.
        message = cloudpickle.dumps(Request(function, arguments))
        with suppress(ConnectionError):  # it has died, which the wait for its reply reports
            self._connection.send_bytes(message)

    def _receive(self, tick: Tick) -> Yielded | Returned:
        while not self._connection.poll(TICK_SECONDS):
            tick()
        try:
            reply: Reply = self._connection.recv()
        except (EOFError, ConnectionError):
            raise RiskheadsError(
                "The process that drives Ray has died, perhaps for lack of memory.",
                f"Run the same command again: finished work is kept. What it printed is in {self._log.path}.",
            ) from None
        if not isinstance(reply, Failed):
            return reply
        if reply.is_expected:
            raise reply.error
        self._on_crash()
        raise RiskheadsError(reply.error.problem, f"The traceback is in {self._log.path}.")

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise
