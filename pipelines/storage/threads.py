"""Overlapping the waits for storage."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
IO_THREADS = 16


def in_threads(function: Callable[[T], R], items: Iterable[T], ahead: int = 4 * IO_THREADS) -> Iterator[R]:
    """`map` that overlaps waiting on storage, with at most `ahead` results held."""
    remaining = iter(items)
    with ThreadPoolExecutor(min(IO_THREADS, ahead)) as pool:
        pending = [pool.submit(function, item) for item in islice(remaining, ahead)]
        while pending:
            result = pending.pop(0).result()
            pending += [pool.submit(function, item) for item in islice(remaining, 1)]
            yield result


def read_ahead(items: Iterator[T]) -> Iterator[T]:
    """Fetch each item, none of which is None, on a thread while the one before is in use."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
