"""Notes and progress for the user: a live bar in a terminal, one line in a notebook, an occasional line in a log."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from rich.progress import BarColumn, Progress, ProgressColumn, Task, TaskProgressColumn, TimeElapsedColumn
from rich.table import Column
from rich.text import Text

from pipelines.base.display import Screen
from pipelines.base.redaction import redact
from pipelines.base.text import printable

LOG_EVERY_SECONDS, REDRAW_EVERY_SECONDS = 30, 1
CLOCK = "%F %T"
Update = Callable[[float, str], None]  # takes the fraction that is done, and a detail

console = Screen()


class _NotebookLine:
    def __init__(self) -> None:
        self._display: Any = None

    def show(self, text: str) -> None:
        content = {"text/plain": printable(redact(text))}
        if self._display:
            self._display.update(content, raw=True)
        else:
            self._display = sys.modules["IPython"].display.display(content, raw=True, display_id=True)


@dataclass
class _Call:
    line: _NotebookLine | None = None
    warned: set[str] = field(default_factory=set)


_call: ContextVar[_Call | None] = ContextVar("call", default=None)


@contextmanager
def reporting() -> Iterator[None]:
    """Around one call of the API."""
    ipython = sys.modules.get("IPython")
    in_kernel = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    before = _call.set(_Call(_NotebookLine() if in_kernel else None))
    try:
        yield
    finally:
        _call.reset(before)


def _this_call() -> _Call:
    return _call.get() or _Call()


def note(message: str, style: str | None = None) -> None:
    console.print(redact(message), style=style)


def warn(message: str) -> None:
    note(f"warning: {message}", "yellow")


def warn_once(message: str) -> None:
    warned = _this_call().warned
    if message not in warned:
        warned.add(message)
        warn(message)


def status(message: str) -> None:
    """What is going on, which is of no interest afterwards."""
    if line := _this_call().line:
        line.show(message)
    else:
        note(message)


def progress(title: str) -> AbstractContextManager[Update]:
    if line := _this_call().line:
        return _in_notebook(title, line)
    # A notebook's `!command` gets a terminal, but the notebook keeps every frame that is drawn on it.
    if console.is_terminal and "JPY_PARENT_PID" not in os.environ:
        return _in_terminal(title)
    return _in_log(title)


def _now_and_then(seconds: float, update: Update) -> Update:
    last = time.monotonic()

    def update_if_due(done: float, detail: str) -> None:
        nonlocal last
        if time.monotonic() - last >= seconds:
            last = time.monotonic()
            update(done, detail)

    return update_if_due


@contextmanager
def _in_notebook(title: str, line: _NotebookLine) -> Iterator[Update]:
    started = time.monotonic()

    def show(done: float, detail: str) -> None:
        line.show(f"{title}: {done:.0%} in {time.monotonic() - started:.0f} s  {detail}".rstrip())

    line.show(title)
    yield _now_and_then(REDRAW_EVERY_SECONDS, show)
    show(1, "")


@contextmanager
def _in_log(title: str) -> Iterator[Update]:
    def log(done: float, detail: str) -> None:
        note(f"{time.strftime(CLOCK)} {title}: {done:.0%} {detail}".rstrip())

    note(f"{time.strftime(CLOCK)} {title}")
    yield _now_and_then(LOG_EVERY_SECONDS, log)


class _Field(ProgressColumn):
    """Text beside a bar. Rich's own column would bypass `Screen.render_str`."""

    def __init__(self, name: str) -> None:
        super().__init__(Column(no_wrap=True))
        self._name = name

    def render(self, task: Task) -> Text:
        return console.render_str(redact(task.fields[self._name]))


@contextmanager
def _in_terminal(title: str) -> Iterator[Update]:
    columns = (_Field("title"), BarColumn(16), TaskProgressColumn(), TimeElapsedColumn(), _Field("detail"))
    with Progress(*columns, console=console, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task("", total=1, title=title, detail="")
        yield lambda done, detail: bar.update(task, completed=done, detail=detail)
        bar.update(task, completed=1, detail="")
