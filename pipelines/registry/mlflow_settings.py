"""How MLflow has to be set while we use it. It takes these from the environment alone, on import and on every call."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from pipelines.base.process_state import WhileInUse, environment

ALWAYS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_UV_AUTO_DETECT": "false",  # or the current folder's project files go into each model
}
UNLESS_SET = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",  # its own defaults wait minutes for a dead server
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
CHATTY_LOGGERS = ("mlflow", "alembic")


@WhileInUse
@contextmanager
def quiet_mlflow() -> Iterator[None]:
    """Import MLflow only inside this."""
    defaults = {name: value for name, value in UNLESS_SET.items() if name not in os.environ}
    with environment(defaults | ALWAYS):
        import_module("mlflow")  # which sets its loggers' levels
        levels = {logger: logger.level for logger in map(logging.getLogger, CHATTY_LOGGERS)}
        for logger in levels:
            logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            for logger, level in levels.items():
                logger.setLevel(level)
