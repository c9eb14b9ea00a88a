"""The Ray Jobs API: send a command, follow its log, learn its exit code."""

import asyncio
import logging
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from time import sleep

import aiohttp
import requests

from pipelines.adapters.ray_cluster import CODE
from pipelines.base.errors import RiskheadsError, UsageError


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
    def _errors(self) -> Iterator[None]:
        from ray.exceptions import AuthenticationError

        try:
            yield
        except AuthenticationError as error:
            raise UsageError(
                f"The cluster at {self._address} did not accept the token.",
                "Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH to the one that the cluster was started with.",
            ) from error
        except (RuntimeError, OSError) as error:
            raise RiskheadsError(
                f"The Ray Jobs API at {self._address} failed: {str(error)[:500]}", "Check --address and the cluster."
            ) from error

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
            if "status code 404" not in str(error):
                raise
            return None

    def follow(self, job_id: str, show: Callable[[str], None]) -> tuple[int, str]:
        """Show the job's log until it ends. Returns its exit code and Ray's last word on it."""

        async def tail() -> None:
            async for text in self._client.tail_job_logs(job_id):
                show(text)

        with self._errors():
            with suppress(aiohttp.ClientError):  # a dropped stream says nothing about the job
                asyncio.run(tail())
            while not (job := self._client.get_job_info(job_id)).status.is_terminal():
                sleep(1)
        code = job.driver_exit_code or 1
        return (0 if job.status.value == "SUCCEEDED" else code if 0 < code < 128 else 1), job.message or ""
