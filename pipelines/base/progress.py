"""Notes and progress for the user. Stages call these; the command line decides where they go."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TaskProgressColumn, TimeElapsedColumn
from rich.table import Column
from rich.text import Text

from pipelines.base.redaction import redact
from pipelines.base.text import printable

LOG_EVERY_SECONDS = 30
CLOCK = "%F %T"


class Screen(Console):
    """Prints users' text as it is, but for control characters, which it spells out."""

    def __init__(self, file: TextIO | None = None, width: int | None = None) -> None:
        super().__init__(
            stderr=True, file=file, width=width, markup=False, highlight=False, emoji=False, soft_wrap=True
        )

    def render_str(self, text: str, **options: Any) -> Text:
        """Every string passes through here, a table's cells included, before its width is measured."""
        return super().render_str(printable(text), **options)

    def on_broken_pipe(self) -> None:
        """The work goes on, and keeps its exit code, when the reader of its output has gone."""
        self.quiet = True


console = Screen()


def note(message: str, style: str | None = None) -> None:
    console.print(redact(message), style=style)


def warn(message: str) -> None:
    note(f"warning: {message}", "yellow")


class _Field(ProgressColumn):
    """Text beside a bar. Rich's own column would bypass `Screen.render_str`."""

    def __init__(self, name: str) -> None:
        super().__init__(Column(no_wrap=True))
        self._name = name

    def render(self, task: Task) -> Text:
        return console.render_str(redact(task.fields[self._name]))


@contextmanager
def progress(title: str) -> Iterator[Callable[[float, str], None]]:
    """Yields `update(fraction done, detail)`: a live bar in a terminal, an occasional line in a log."""
    if console.is_terminal:
        columns = (_Field("title"), BarColumn(16), TaskProgressColumn(), TimeElapsedColumn(), _Field("detail"))
        with Progress(*columns, console=console, redirect_stdout=False, redirect_stderr=False) as bar:
            task = bar.add_task("", total=1, title=title, detail="")
            yield lambda done, detail: bar.update(task, completed=done, detail=detail)
            bar.update(task, completed=1, detail="")
        return
    note(f"{time.strftime(CLOCK)} {title}")
    last = time.monotonic()

    def log(done: float, detail: str) -> None:
        nonlocal last
        if time.monotonic() - last >= LOG_EVERY_SECONDS:
            last = time.monotonic()
            note(f"{time.strftime(CLOCK)} {title}: {done:.0%} {detail}".rstrip())

    yield log
