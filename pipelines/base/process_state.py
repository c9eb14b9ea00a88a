"""Borrowing what a whole process shares, and giving it back as it was."""

import logging
import os
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import lru_cache
from threading import Lock
from typing import Any, Generic, ParamSpec, TypeVar, cast

from pipelines.base.redaction import redact
from pipelines.base.text import printable

P = ParamSpec("P")
T = TypeVar("T")
# What torch says on seeing Arrow's memory, which we only read.
READ_ONLY_WARNING = "The given (NumPy array|buffer) is not writable"


class WhileInUse(Generic[T]):
    """A context that calls on several threads share: the first enters it, and the last leaves it."""

    def __init__(self, context: Callable[[], AbstractContextManager[T]]) -> None:
        self._context, self._lock, self._entered, self._users = context, Lock(), ExitStack(), 0

    def __enter__(self) -> T:
        with self._lock:
            if not self._users:
                self._value = self._entered.enter_context(self._context())
            self._users += 1
            return self._value

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._entered.close()


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def redacted_logging() -> Iterator[None]:
    """Libraries log the URLs that they fail to reach, credentials and all."""
    make_record = logging.getLogRecordFactory()

    def make_redacted(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        with suppress(TypeError, ValueError):
            message = record.getMessage()
            if (safe := printable(redact(message))) != message:
                record.msg, record.args = safe, ()
        if record.exc_info and record.exc_info[1]:
            record.exc_text = safe_traceback(record.exc_info[1])
        return record

    logging.setLogRecordFactory(make_redacted)
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_record)


def safe_traceback(error: BaseException) -> str:
    return printable(redact("".join(traceback.format_exception(error))))


_per_call_caches: list[Callable[[], None]] = []


def cached_for_the_call(maxsize: int | None = None) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`lru_cache` for what would be stale or a burden by a notebook's next call."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        cached = lru_cache(maxsize)(function)
        _per_call_caches.append(cached.cache_clear)
        return cast(Callable[P, T], cached)

    return decorate


def clear_call_caches() -> None:
    for clear in _per_call_caches:
        clear()
