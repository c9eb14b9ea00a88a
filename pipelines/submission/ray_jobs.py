"""In a child process, the Ray Jobs API: send a command, follow its log, learn its exit code."""

import logging
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import monotonic, sleep
from typing import TypeVar

import requests
from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from pipelines.base.errors import RiskheadsError, UsageError, first_line
from pipelines.runtime.environments import CODE
from pipelines.runtime.watchdog import wait_seconds
from pipelines.submission.results import JobEnd, SubmitResult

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
        logging.disable(logging.INFO)  # the client narrates each upload
        with self._errors():
            self._client = JobSubmissionClient(address)

    @contextmanager
    def _errors(self, remedy: str = "Check --address and the cluster.") -> Iterator[None]:
        try:
            yield
        except AuthenticationError as error:
            raise UsageError(
                f"The cluster at {self._address} did not accept the token.",
                "Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH to the one that the cluster was started with.",
            ) from error
        except (RuntimeError, OSError) as error:
            raise RiskheadsError(f"The Ray Jobs API at {self._address} failed: {first_line(error)}", remedy) from error

    def submit(self, name: str, arguments: Sequence[str], folder: Path, env: dict[str, str]) -> SubmitResult:
        """Unless a job of this `name` is running or has succeeded."""
        with self._errors():
            attempt = 1
            while (status := self._status(job_id := f"{name}-{attempt}")) in ("FAILED", "STOPPED"):
                attempt += 1
            if status is not None:
                return SubmitResult(job_id=job_id, submitted=False)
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
                return SubmitResult(job_id=job_id, submitted=False)
            return SubmitResult(job_id=job_id, submitted=True)

    def _status(self, job_id: str) -> str | None:
        try:
            return str(self._client.get_job_status(job_id).value)
        except RuntimeError as error:
            if not _is_unknown_job(error):
                raise
            return None

    def follow(self, job_id: str) -> Iterator[str | JobEnd]:
        """The job's log, each line once, and then how it ended.

        The log is short, so it is fetched whole. A stream of it can drop, or go silent, without saying so.
        """
        shown, ended = 0, False
        while not ended:
            sleep(POLL_SECONDS)
            with self._errors(f"{job_id} may still be running: check with `ray job status`."):
                job = _insist(lambda: self._client.get_job_info(job_id), wait_seconds())
                ended = job.status.is_terminal()
                log = self._final_log(job_id, shown) if ended else self._whole_lines(job_id)[shown:]
            if log:
                yield log
                shown += len(log)
        yield JobEnd(_exit_code(job.status.value, job.driver_exit_code), job.message or "")

    def _whole_lines(self, job_id: str) -> str:
        try:
            log = self._client.get_job_logs(job_id)
        except (RuntimeError, OSError):  # the next poll catches up
            return ""
        return log[: log.rfind("\n") + 1]

    def _final_log(self, job_id: str, shown: int) -> str:
        try:
            return _insist(lambda: self._client.get_job_logs(job_id), LAST_LOG_SECONDS)[shown:]
        except (RuntimeError, OSError) as error:  # the node that holds it may be gone
            return f"warning: {job_id} has ended, but the rest of its log can't be fetched: {first_line(error)}\n"


def submit_and_follow(
    address: str, name: str, arguments: Sequence[str], folder: Path, env: dict[str, str], detach: bool
) -> Iterator[SubmitResult | str | JobEnd]:
    jobs = Jobs(address)
    submitted = jobs.submit(name, arguments, folder, env)
    yield submitted
    if not detach:
        yield from jobs.follow(submitted.job_id)


def _exit_code(status: str, drivers: int | None) -> int:
    if status == "SUCCEEDED":
        return 0
    return drivers if drivers and 0 < drivers < 128 else 1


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
