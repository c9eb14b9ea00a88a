"""The Ray Jobs API: send a command, follow its log, learn its exit code."""

import logging
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from time import monotonic, sleep
from typing import TypeVar

import requests

from pipelines.base.errors import RiskheadsError, UsageError, first_line
from pipelines.base.progress import warn
from pipelines.runtime.cluster import CODE, wait_seconds

T = TypeVar("T")
POLL_SECONDS = 1
LAST_LOG_SECONDS = 30


class Jobs:
    def __init__(self, address: str) -> None:
        self._address = address = (address if "://" in address else f"http://{address}").rstrip("/")
        try:
            requests.get(f"{address}/api/version", timeout=5)  # Ray's client would wait with no limit
        except requests.exceptions.SSLError:
            pass
        except requests.RequestException as error:
            raise UsageError(
                f"No Ray dashboard answers at {address}.",
                "Give its URL, such as http://127.0.0.1:8265 while `ray dashboard cluster.yaml` is running.",
            ) from error
        for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # either would override the address given
            os.environ.pop(name, None)
        logging.disable(logging.INFO)  # the client narrates each upload
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        from ray.job_submission import JobSubmissionClient

        with self._errors():
            self._client = JobSubmissionClient(address)

    @contextmanager
    def _errors(self, remedy: str = "Check --address and the cluster.") -> Iterator[None]:
        from ray.exceptions import AuthenticationError

        try:
            yield
        except AuthenticationError as error:
            raise UsageError(
                f"The cluster at {self._address} did not accept the token.",
                "Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH to the one that the cluster was started with.",
            ) from error
        except (RuntimeError, OSError) as error:
            raise RiskheadsError(f"The Ray Jobs API at {self._address} failed: {first_line(error)}", remedy) from error

    def submit(self, name: str, arguments: Sequence[str], folder: Path, env: dict[str, str]) -> tuple[str, bool]:
        """The id of a job of this `name` that is running or has succeeded, and whether this call started it."""
        with self._errors():
            for attempt in count(1):
                job_id = f"{name}-{attempt}"
                status = self._status(job_id)
                if status in ("FAILED", "STOPPED"):
                    continue
                if status is None:
                    runtime_env = {
                        "working_dir": str(folder),
                        "py_modules": list(CODE),
                        "excludes": ["__pycache__"],
                        "env_vars": env,
                    }
                    entrypoint = shlex.join(["python", "-m", "pipelines", *arguments])
                    try:
                        self._client.submit_job(entrypoint=entrypoint, submission_id=job_id, runtime_env=runtime_env)
                    except RuntimeError:
                        if self._status(job_id) is None:  # otherwise a twin of ours got there first
                            raise
                        return job_id, False
                return job_id, status is None
        raise AssertionError("count() does not end")

    def _status(self, job_id: str) -> str | None:
        try:
            return str(self._client.get_job_status(job_id).value)
        except RuntimeError as error:
            if not _is_unknown_job(error):
                raise
            return None

    def follow(self, job_id: str, show: Callable[[str], None]) -> tuple[int, str]:
        """Show the job's log, each line once, until it ends. Returns its exit code and Ray's last word on it.

        The log is short, so it is fetched whole. A stream of it can drop, or go silent, without saying so.
        """
        shown, ended = 0, False
        while not ended:
            sleep(POLL_SECONDS)
            with self._errors(f"{job_id} may still be running: check with `ray job status`."):
                job = _insist(lambda: self._client.get_job_info(job_id), wait_seconds())
                ended = job.status.is_terminal()
                log = self._final_log(job_id) if ended else self._whole_lines(job_id)
            if len(log) > shown:
                show(log[shown:])
                shown = len(log)
        code = job.driver_exit_code or 1
        return (0 if job.status.value == "SUCCEEDED" else code if 0 < code < 128 else 1), job.message or ""

    def _whole_lines(self, job_id: str) -> str:
        try:
            log = self._client.get_job_logs(job_id)
        except (RuntimeError, OSError):  # the next poll catches up
            return ""
        return log[: log.rfind("\n") + 1]

    def _final_log(self, job_id: str) -> str:
        try:
            return _insist(lambda: self._client.get_job_logs(job_id), LAST_LOG_SECONDS)
        except (RuntimeError, OSError) as error:  # the node that holds it may be gone
            warn(f"{job_id} has ended, but the rest of its log can't be fetched: {first_line(error)}")
            return ""


def _insist(request: Callable[[], T], seconds: float) -> T:
    """A tunnel or a proxy that fails for a while says nothing about the job."""
    deadline = monotonic() + seconds
    while True:
        try:
            return request()
        except (RuntimeError, OSError) as error:
            if _is_unknown_job(error) or monotonic() > deadline:
                raise
            sleep(POLL_SECONDS)


def _is_unknown_job(error: Exception) -> bool:
    return "status code 404" in str(error)
