"""An MLflow client for a database that other commands write to at the same moment."""

import random
import time
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

P = ParamSpec("P")
R = TypeVar("R")
RETRY_PAUSES = (0.05, 0.2, 0.5, 2)
# What MLflow makes of a broken unique constraint, and of a lock or deadlock. It has rolled back by then.
LOST_A_RACE = ("BAD_REQUEST", "TEMPORARILY_UNAVAILABLE")


def _retried(write: Callable[P, R]) -> Callable[P, R]:
    @wraps(write)
    def retrying(*arguments: P.args, **options: P.kwargs) -> R:
        for pause in RETRY_PAUSES:
            try:
                return write(*arguments, **options)
            except MlflowException as error:
                if error.error_code not in LOST_A_RACE:
                    raise
                time.sleep(pause * random.uniform(0.5, 1.5))  # or the rivals would meet again
        return write(*arguments, **options)

    return retrying


class SharingClient(MlflowClient):
    """MLflow looks for a row and then inserts it, so of two writers of one row, the slower fails."""

    create_experiment = _retried(MlflowClient.create_experiment)
    create_run = _retried(MlflowClient.create_run)
    update_run = _retried(MlflowClient.update_run)
    set_terminated = _retried(MlflowClient.set_terminated)
    set_tag = _retried(MlflowClient.set_tag)
    log_batch = _retried(MlflowClient.log_batch)
    log_inputs = _retried(MlflowClient.log_inputs)
    create_registered_model = _retried(MlflowClient.create_registered_model)
    create_model_version = _retried(MlflowClient.create_model_version)
    set_model_version_tag = _retried(MlflowClient.set_model_version_tag)
    set_registered_model_tag = _retried(MlflowClient.set_registered_model_tag)
    set_registered_model_alias = _retried(MlflowClient.set_registered_model_alias)
