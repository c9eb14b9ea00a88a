"""Running one command: stdout for the result, stderr for progress, and a log file for everyone else's chatter."""

import json
import logging
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NoReturn, TextIO

from pipelines.api.calls import take_over_log
from pipelines.base import progress
from pipelines.base.display import UNWRAPPED, Screen
from pipelines.base.errors import RiskheadsError, explain, unexpected
from pipelines.base.process_state import redacted_logging, safe_traceback
from pipelines.base.redaction import redact_urls
from pipelines.base.result import Result
from pipelines.cli import interrupts
from pipelines.cli.interrupts import INTERRUPTED
from pipelines.runtime.allocator import reuse_large_blocks
from pipelines.storage.log import Log


class Terminal:
    """The process is the command's own, so it may do what a function of the API must not."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._stdout: TextIO = sys.stdout
        self._log: Log | None = None

    def run(self, action: Callable[[], Result]) -> NoReturn:
        reuse_large_blocks()
        take_over_log.set(self._divert_to)
        logging.captureWarnings(True)
        logging.getLogger("py.warnings").addHandler(logging.StreamHandler())
        code = 1
        try:
            interrupts.unwind()
            with redacted_logging():
                code = self._report(action)
        except KeyboardInterrupt:  # a second one, while the first is being reported
            code = INTERRUPTED
        except Exception as error:  # while reporting another
            self._unexpected(error)
        finally:
            self._exit(code)

    def _divert_to(self, log: Log) -> None:
        """By file descriptor, since native code prints too."""
        with log.open() as file:
            self._log = log
            self._stdout = os.fdopen(os.dup(1), "w", errors="backslashreplace")
            progress.console.file = os.fdopen(os.dup(2), "w", errors="backslashreplace")
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)

    def _report(self, action: Callable[[], Result]) -> int:
        try:
            self._print(action())
        except (KeyboardInterrupt, Exception) as error:
            if interrupts.received or isinstance(error, KeyboardInterrupt):
                progress.note("Interrupted. The same command continues from here.")
                return INTERRUPTED
            failure = explain(error) or self._unexpected(error)
            self._print_failure(failure)
            return failure.exit_code
        return 0

    def _unexpected(self, error: Exception) -> RiskheadsError:
        with suppress(OSError):
            print(safe_traceback(error), file=sys.stderr, flush=True)
        return unexpected(error, f"The traceback is in {self._log.path}." if self._log else "")

    def _print_failure(self, failure: RiskheadsError) -> None:
        if self._as_json:
            about = {"error": failure.problem, "remedy": failure.remedy, "exit_code": failure.exit_code}
            self._print_json(failure.details | about)
        elif failure.result and failure.result.shown_on_failure:
            self._print(failure.result)
        progress.note(f"error: {failure.problem}", "bold red")
        if failure.remedy:
            progress.note(failure.remedy)

    def _print(self, result: Result) -> None:
        if self._as_json:
            self._print_json(result.to_dict())
        else:
            Screen(self._stdout, None if self._stdout.isatty() else UNWRAPPED).show(result.blocks())

    def _print_json(self, values: Mapping[str, object]) -> None:
        with suppress(BrokenPipeError):
            print(json.dumps(redact_urls(values)), file=self._stdout, flush=True)

    def _exit(self, code: int) -> NoReturn:
        """At once, since tearing down the interpreter takes a second."""
        interrupts.ignore()
        for stream in (self._stdout, progress.console.file, sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        if self._log:
            self._log.close()
        os._exit(code)
