"""Running one command: stdout for the result, stderr for progress, and a log file for everyone else's chatter."""

import json
import logging
import os
import sys
import time
import traceback
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

from rich.console import Console

from pipelines.base import progress
from pipelines.base.errors import RiskheadsError, explain
from pipelines.base.redaction import redact, redact_file, redact_urls
from pipelines.base.text import printable
from pipelines.cli import interrupts
from pipelines.cli.interrupts import INTERRUPTED
from pipelines.storage.location import Location
from pipelines.storage.workspace import Workspace

if TYPE_CHECKING:
    from pipelines.session import Session

Result = dict[str, Any]
Display = Callable[[Console, Result], None]


class Terminal:
    def __init__(self, as_json: bool, show: Display, workspace: str | None = None) -> None:
        self._as_json, self._show, self._workspace = as_json, show, workspace
        self._session: Session | None = None
        self._stdout: TextIO = sys.stdout
        self._log: Path | None = None

    def session(self, preferred: Location | None = None, embedded: bool = False) -> "Session":
        """Open until the command ends. Its workspace is --workspace, else `preferred`, else the usual one."""
        from pipelines.session import Session

        named = self._workspace or os.environ.get("RISKHEADS_WORKSPACE") or ".riskheads"
        workspace = preferred if preferred and not self._workspace else Location.of(named)
        logs = Workspace(workspace).logs
        logs.require_writable("That is in the workspace: choose another with --workspace.")
        self._divert(Path(logs.path))
        self._session = Session(workspace, embedded)
        return self._session

    def _divert(self, folder: Path) -> None:
        """By file descriptor, since much of Ray's output comes from C++ and from child processes."""
        folder.mkdir(parents=True, exist_ok=True)
        self._log = folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex}.log"
        self._stdout = os.fdopen(os.dup(1), "w", errors="backslashreplace")
        progress.console.file = os.fdopen(os.dup(2), "w", errors="backslashreplace")
        with self._log.open("a") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)

    def run(self, action: Callable[[], Result]) -> NoReturn:
        _redact_logging()
        code = 1
        try:
            interrupts.unwind()
            code = self._report(action)
        except KeyboardInterrupt:  # a second one, while the first is being reported
            code = INTERRUPTED
        except Exception as error:  # while reporting another
            self._unexpected(error)
        finally:
            self._exit(code)

    def _report(self, action: Callable[[], Result]) -> int:
        code = 0
        try:
            self._print(action())
        except (KeyboardInterrupt, Exception) as error:
            if interrupts.received or isinstance(error, KeyboardInterrupt):
                progress.note("Interrupted. The same command continues from here.")
                return INTERRUPTED
            failure = explain(error) or self._unexpected(error)
            code = failure.exit_code
            if self._as_json:
                self._print(failure.details | {"error": failure.problem, "remedy": failure.remedy, "exit_code": code})
            elif "models" in failure.details:
                self._print(failure.details)
            progress.note(f"error: {failure.problem}", "bold red")
            if failure.remedy:
                progress.note(failure.remedy)
        return code

    def _unexpected(self, error: Exception) -> RiskheadsError:
        trace = _fit_to_print(traceback.format_exc())
        with suppress(OSError):
            print(trace, file=sys.stderr, flush=True)
        if self._session:
            self._session.cluster.keep_logs()
        last_line = str(error).strip().rpartition("\n")[2]
        return RiskheadsError(
            f"Unexpected {type(error).__name__}: {last_line}", f"The traceback is in {self._log}." if self._log else ""
        )

    def _print(self, result: Result) -> None:
        result = redact_urls(result)
        if self._as_json:
            with suppress(BrokenPipeError):
                print(json.dumps(result), file=self._stdout, flush=True)
            return
        width = None if self._stdout.isatty() else 200
        self._show(progress.Screen(self._stdout, width), result)

    def _exit(self, code: int) -> NoReturn:
        """At once: tearing down the interpreter takes a second, and Ray's threads can block it for good."""
        interrupts.ignore()
        for stream in (self._stdout, progress.console.file, sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        with suppress(OSError):
            if self._log and not self._log.stat().st_size:
                self._log.unlink()
            elif self._log:
                redact_file(self._log)  # native code and child processes write there without `logging`
        if self._session:
            self._session.cluster.exit(code)
        os._exit(code)


def _fit_to_print(text: str) -> str:
    return printable(redact(text))


def _redact_logging() -> None:
    """Libraries log the URLs that they fail to reach, credentials and all."""
    logging.captureWarnings(True)
    logging.getLogger("py.warnings").addHandler(logging.StreamHandler())
    make_record = logging.getLogRecordFactory()

    def redacted(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        with suppress(TypeError, ValueError):
            record.msg, record.args = _fit_to_print(record.getMessage()), ()
        if record.exc_info and record.exc_info[1]:
            record.exc_text = _fit_to_print("".join(traceback.format_exception(record.exc_info[1])))
        return record

    logging.setLogRecordFactory(redacted)
