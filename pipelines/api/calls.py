"""What every call of the API has around it. The process is the caller's, and is left as it was."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar, get_type_hints

from pydantic import TypeAdapter, ValidationError

from pipelines.api.arguments import Place
from pipelines.base.errors import UsageError, explain
from pipelines.base.process_state import READ_ONLY_WARNING, WhileInUse, clear_call_caches, redacted_logging
from pipelines.base.progress import reporting
from pipelines.features.cache.erased import again_if_forgotten
from pipelines.session import Session
from pipelines.storage.location import Location
from pipelines.storage.log import Log

P = ParamSpec("P")
R = TypeVar("R")
# Modules for `Cluster.warm_up`.
RAY_DATA, RAY_TRAIN = "pipelines.runtime.ray_pool", "pipelines.training.ray_train"
# The command line sets this, to send all that its process prints to the log, and to close that itself.
take_over_log: ContextVar[Callable[[Log], None] | None] = ContextVar("take_over_log", default=None)


@WhileInUse
@contextmanager
def _borrowed_process() -> Iterator[None]:
    with redacted_logging(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", READ_ONLY_WARNING)
        warnings.filterwarnings("ignore", module="mlflow|tqdm")  # advice on how we call them
        try:
            yield
        finally:
            clear_call_caches()


def api_function(function: Callable[P, R]) -> Callable[P, R]:
    """Checks the arguments against their annotations, and raises an expected failure as one of our errors."""

    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        given = inspect.signature(function).bind(*arguments, **options).arguments
        types = get_type_hints(function, localns={"LoadedModel": Any}, include_extras=True)
        checked = {name: _checked(name, value, types[name]) for name, value in given.items()}
        with _borrowed_process, reporting():
            try:
                return again_if_forgotten(lambda: function(**checked))  # type: ignore[call-arg]
            except Exception as error:
                if expected := explain(error):
                    raise expected from None  # the library's own error may have credentials in it
                raise

    return call


def _checked(name: str, value: object, annotation: Any) -> Any:
    try:
        return TypeAdapter(annotation).validate_python(value)
    except ValidationError as failure:
        messages = dict.fromkeys(error["msg"].removeprefix("Value error, ") for error in failure.errors())
    raise UsageError(f"Wrong {name}: {'; or: '.join(messages)}.", "See docs/python.md.")


@contextmanager
def open_session(
    workspace: Place | None, preferred: Location | None = None, *, embedded: bool = False, warm_up: str | None = None
) -> Iterator[Session]:
    """In `workspace`, else `preferred`, else the usual one. Nothing that it starts outlasts it."""
    if workspace:
        root = Location.of(workspace)
    else:
        root = preferred or Location.of(os.environ.get("RISKHEADS_WORKSPACE") or ".riskheads")
    session = Session(root, embedded)
    with ExitStack() as cleanup:
        if take_over := take_over_log.get():
            take_over(session.log)
        else:
            cleanup.callback(session.log.close)
        cleanup.callback(session.close)
        if warm_up:
            session.cluster.warm_up(warm_up)
        yield session
