"""`submit`: a command as a Ray job, with our code and the command's config file, and nothing else."""

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from pipelines.base.digest import digest
from pipelines.base.errors import DataError, PromotionRefused, RiskheadsError, UsageError
from pipelines.base.progress import console, note
from pipelines.base.redaction import has_credentials, redact, redact_urls
from pipelines.nightly.config import NightlyConfig, today
from pipelines.runtime import environments
from pipelines.runtime.child import ChildProcess
from pipelines.runtime.environments import STORAGE_SETTINGS
from pipelines.runtime.scratch_folder import ScratchFolder
from pipelines.storage.location import URI, Location
from pipelines.storage.log import Log
from pipelines.storage.workspace import temporary_logs
from pipelines.submission.results import JobEnd, SubmitResult

FORWARDED = ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "RISKHEADS_WORKSPACE", "RISKHEADS_WAIT_SECONDS")
ERRORS = {error.exit_code: error for error in (UsageError, DataError, PromotionRefused)}
CONFIG_NAME = "config.yaml"


@dataclass(frozen=True)
class Command:
    """A command line, and what the command-line parser found in it."""

    arguments: Sequence[str]
    config: Path | None
    paths: Sequence[str]
    date: str | None
    repeats: bool  # asked to run again even if an earlier run succeeded


def _with_sent_config(argument: str, config: Path) -> str:
    path = argument.removeprefix("--config=")
    return argument.removesuffix(path) + CONFIG_NAME if Path(path) == config else argument


@dataclass(frozen=True)
class _Job:
    name: str
    arguments: list[str]
    env: dict[str, str]


def submit(address: str, command: Command, detach: bool) -> SubmitResult:
    job, log = _job_for(command), Log(temporary_logs())
    with tempfile.TemporaryDirectory() as folder, closing(log):
        Path(folder, "README").write_text("A riskheads job starts in this folder.\n")  # Ray can't upload an empty one
        if command.config:
            shutil.copyfile(command.config, Path(folder, CONFIG_NAME))
        with closing(ChildProcess(environments.for_the_jobs_client(), ScratchFolder(), log)) as child:
            function = "pipelines.submission.ray_jobs:submit_and_follow"
            events = child.stream(function, address, job.name, job.arguments, Path(folder), job.env, detach)
            result: SubmitResult = next(events)
            job_id = result.job_id
            note(
                f"Submitted {job_id}"
                if result.submitted
                else f"{job_id} is already running or done; it was not sent again"
            )
            return result if detach else _follow(result, events, prints_json="--json" in job.arguments)


def _job_for(command: Command) -> _Job:
    verb, *arguments = command.arguments
    env, paths = _forwarded_environment(), list(command.paths)
    name = f"riskheads-{verb}-{uuid.uuid4().hex[:12]}"
    if command.config:
        arguments = [_with_sent_config(argument, command.config) for argument in arguments]
    if command.config and verb == "nightly":
        config = NightlyConfig.read(command.config)
        paths += config.paths()
        if not command.repeats:  # the same night gets the same name, and so is sent once
            night = command.date or today().isoformat()
            name = f"riskheads-nightly-{night}-{digest(config.model_dump(), command.paths, env)[:12]}"
        env["RISKHEADS_TODAY"] = today().isoformat()
    for path in paths:
        _require_reachable(path)
    if redact_urls(arguments) != arguments:
        raise UsageError(
            "A URL in the command has credentials in it, and a job's command shows in Ray's dashboard.",
            "Set them on the cluster instead.",
        )
    return _Job(name, [verb, *arguments], env)


def _forwarded_environment() -> dict[str, str]:
    env = {name: os.environ[name] for name in (*FORWARDED, *STORAGE_SETTINGS) if os.environ.get(name)}
    if leaky := [name for name, value in env.items() if has_credentials(value)]:
        raise UsageError(
            f"{leaky[0]} has credentials in it, and a job's environment shows in Ray's dashboard.",
            "Set them on the cluster instead.",
        )
    return env


def _require_reachable(path: str) -> None:
    Location.of(path)  # refuses credentials
    if not (URI.fullmatch(path) or path.startswith("/")):
        raise UsageError(
            f"The cluster can't see {path}, a path relative to this machine.",
            "Use an s3:// or gs:// URI, or an absolute path that every node mounts.",
        )


def _follow(result: SubmitResult, events: Iterator[str | JobEnd], prints_json: bool) -> SubmitResult:
    lines: list[str] = []
    while not isinstance(event := next(events), JobEnd):
        console.out(redact(event), end="")
        lines += event.splitlines()
    printed = _last_json(lines) if prints_json else {}
    result = SubmitResult.model_validate(printed | result.to_dict())
    if not event.exit_code:
        return result
    cause = printed.get("error") or event.message.partition(", last available logs")[0][:300]
    error = ERRORS.get(event.exit_code, RiskheadsError)
    raise error(f"The job {result.job_id} failed: {cause}", "Its log is above.", result)


def _last_json(lines: list[str]) -> dict[str, object]:
    for line in reversed(lines):
        if line.startswith('{"'):
            with suppress(json.JSONDecodeError):
                return dict(json.loads(line))
    return {}
