"""Expected failures: each says what is wrong and where, then what to do, and has an exit code."""

import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from pipelines.base.redaction import redact
from pipelines.base.text import printable

if TYPE_CHECKING:
    from pipelines.base.result import Result


class RiskheadsError(Exception):
    exit_code: ClassVar[int] = 1

    def __init__(self, problem: str, remedy: str = "", result: "Result | None" = None) -> None:
        """`result` is whatever had been found out by then."""
        self.problem, self.remedy, self.result = redact(problem), redact(remedy), result
        super().__init__(self.problem, self.remedy, result)  # all in `args`, to survive pickling out of a worker

    def __str__(self) -> str:
        return f"{self.problem}\n{self.remedy}".strip()

    @property
    def details(self) -> dict[str, Any]:
        return self.result.to_dict() if self.result else {}

    def _render_traceback_(self) -> list[str]:
        """What IPython shows. Our own frames say nothing that the message doesn't."""
        return [printable(f"{type(self).__name__}: {self}")]


class UsageError(RiskheadsError):
    exit_code = 2


class DataError(RiskheadsError):
    exit_code = 3


class PromotionRefused(RiskheadsError):
    exit_code = 4


def explain(error: BaseException) -> RiskheadsError | None:
    """The error as an expected one, or None for a bug, which deserves its traceback."""
    if isinstance(error, RiskheadsError):
        return error
    if isinstance(error, OSError):
        return RiskheadsError(str(error), "Fix that and run the same command again: finished work is kept.")
    return None


def unexpected(error: BaseException, remedy: str = "") -> RiskheadsError:
    last_line = str(error).strip().rpartition("\n")[2]
    return RiskheadsError(f"Unexpected {type(error).__name__}: {last_line}", remedy)


def first_line(error: BaseException) -> str:
    """The start of a library's message. Redacted first, since half a URL is no longer known for one."""
    return redact(str(error)).strip().partition("\n")[0][:400]


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    choices = sorted(choices)
    if near := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {near[0]}?"
    return f"Choose from: {', '.join(choices[:30])}." if choices else ""


def require_known_format(what: object, found: int, known: int) -> None:
    if found > known:
        raise DataError(f"{what} has format version {found}; this release reads up to {known}.", "Upgrade riskheads.")
