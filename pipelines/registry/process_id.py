"""A name for this process, by which a later one can tell for certain that it has ended."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pipelines.base.digest import digest

_STATE, _START_TIME = 0, 19  # among the fields of /proc/PID/stat that follow the program's name


@dataclass(frozen=True)
class ProcessId:
    scope: str  # processes that share it see each other under the same numbers; empty where that is unknown
    pid: int
    started: str  # numbers are reused. In ticks since boot, which unlike psutil's time ignore changes to the clock

    @classmethod
    def own(cls) -> Self:
        try:
            return cls(_scope(), os.getpid(), _stat(os.getpid())[_START_TIME])
        except OSError:
            return cls("", os.getpid(), "")

    def is_visible(self) -> bool:
        return bool(self.scope) and self.scope == self.own().scope

    def has_ended(self) -> bool:
        """Only for one that is visible."""
        try:
            stat = _stat(self.pid)
        except (FileNotFoundError, ProcessLookupError):
            return True
        return stat[_STATE] == "Z" or stat[_START_TIME] != self.started


def _scope() -> str:
    own = Path("/proc/self")
    if own.readlink().name != str(os.getpid()):  # this /proc shows another namespace's processes
        return ""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    namespaces = [link.readlink() for link in (own / "ns/pid", own / "ns/time") if link.is_symlink()]
    return digest(socket.gethostname(), boot, namespaces, os.getuid())


def _stat(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
