"""Runs a command in a process group of its own, and ends that whole group when it is no longer wanted.

    python supervisor.py CALLER_PID FOLDER SOCKET COMMAND...

That is when the caller writes to our stdin, when the caller has ended, however it did, or when the command has. It then
deletes FOLDER. The command inherits the file descriptor SOCKET. This file imports none of ours, and starts at once.
"""

import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36
LOOK_EVERY_SECONDS, LONGEST_DEATH_SECONDS = 0.2, 10


def supervise(caller: int, socket: int, command: list[str]) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so that we can wait for the group's orphans too
    for stop in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # a scheduler may send these to every process
        signal.signal(stop, lambda *_: None)
    leader = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[socket], process_group=0)
    os.close(socket)
    # The parent is watched besides the pipe, which a fork of the caller may keep open.
    while os.getppid() == caller and leader.poll() is None:
        told_to_stop, _, _ = select.select([sys.stdin], [], [], LOOK_EVERY_SECONDS)
        if told_to_stop:
            break
    _end_group(leader.pid)


def _end_group(group: int) -> None:
    deadline = time.monotonic() + LONGEST_DEATH_SECONDS
    with suppress(ProcessLookupError, ChildProcessError):  # either means that none is left
        while time.monotonic() < deadline:
            os.killpg(group, signal.SIGKILL)
            ended, _ = os.waitpid(-1, os.WNOHANG)
            if not ended:
                time.sleep(0.005)


if __name__ == "__main__":
    caller, folder, socket, *command = sys.argv[1:]
    try:
        supervise(int(caller), int(socket), command)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
