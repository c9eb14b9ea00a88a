"""`submit`: a command as a Ray job, with our code and the command's config file, and nothing else."""

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipelines.base.digest import digest
from pipelines.base.errors import DataError, PromotionRefused, RiskheadsError, UsageError
from pipelines.base.progress import console, note
from pipelines.base.redaction import has_credentials, redact, redact_urls
from pipelines.nightly.config import NightlyConfig, today
from pipelines.runtime.cluster import STORAGE_SETTINGS
from pipelines.storage.location import URI, Location
from pipelines.submission.ray_jobs import Jobs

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


def _printed_result(log: list[str]) -> dict[str, Any]:
    for line in reversed(log):
        if line.startswith('{"'):
            with suppress(json.JSONDecodeError):
                return dict(json.loads(line))
    return {}


def submit(address: str, command: Command, detach: bool) -> dict[str, Any]:
    arguments, paths = list(command.arguments), list(command.paths)
    env = {name: os.environ[name] for name in (*FORWARDED, *STORAGE_SETTINGS) if os.environ.get(name)}
    if leaky := [name for name, value in env.items() if has_credentials(value)]:
        raise UsageError(
            f"{leaky[0]} has credentials in it, and a job's environment shows in Ray's dashboard.",
            "Set them on the cluster instead.",
        )
    name = f"riskheads-{arguments[0]}-{uuid.uuid4().hex[:12]}"
    with tempfile.TemporaryDirectory() as folder:
        if config := command.config:
            if arguments[0] == "nightly":
                settings = NightlyConfig.read(config)
                paths += [
                    *filter(None, [settings.workspace]),
                    *(path for model in settings.models for path in model.paths()),
                ]
                night = command.date or today().isoformat()
                if not command.repeats:
                    name = f"riskheads-nightly-{night}-{digest(settings.model_dump(), command.paths, env)[:12]}"
                env["RISKHEADS_TODAY"] = today().isoformat()
            shutil.copyfile(config, Path(folder, CONFIG_NAME))
            arguments[1:] = [_with_sent_config(argument, config) for argument in arguments[1:]]
        for path in paths:
            Location.of(path)  # refuses credentials
            if not (URI.fullmatch(path) or path.startswith("/")):
                raise UsageError(
                    f"The cluster can't see {path}, a path relative to this machine.",
                    "Use an s3:// or gs:// URI, or an absolute path that every node mounts.",
                )
        if redact_urls(arguments) != arguments:
            raise UsageError(
                "A URL in the command has credentials in it, and a job's command shows in Ray's dashboard.",
                "Set them on the cluster instead.",
            )
        Path(folder, "README").write_text("A riskheads job starts in this folder.\n")  # Ray can't upload an empty one
        jobs = Jobs(address)
        job_id, started = jobs.submit(name, arguments, Path(folder), env)
    note(f"Submitted {job_id}" if started else f"{job_id} is already running or done; it was not sent again")
    result: dict[str, Any] = {"job_id": job_id, "submitted": started}
    if detach:
        return result
    log: list[str] = []

    def show(text: str) -> None:
        console.out(redact(text), end="")
        log.extend(text.splitlines())

    exit_code, message = jobs.follow(job_id, show)
    if "--json" in arguments:
        result = _printed_result(log) | result
    if exit_code:
        raise ERRORS.get(exit_code, RiskheadsError)(
            f"The job {job_id} failed: {result.get('error') or message.partition(', last available logs')[0][:300]}",
            "Its log is above.",
            result,
        )
    return result
