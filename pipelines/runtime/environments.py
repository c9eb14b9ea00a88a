"""The environment variables of the child process, and what of ours goes to a cluster."""

import os
import secrets
import site
from pathlib import Path

CODE = [str(Path(__file__).parents[2] / package) for package in ("heads", "pipelines")]
# Where the storage is, but never the keys to it: a runtime environment shows in Ray's dashboard.
STORAGE_SETTINGS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION")
TRAIN_DEFAULTS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
    # A restart may ask for a node that is dead but not yet known to be, and waits this long to ask again.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "20",
    "RAY_TRAIN_METRICS_ENABLED": "0",
}
PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps every listener on loopback, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_enable_worker_prestart": "0",  # prestarted workers lack our environment and would go unused
    "RAY_idle_worker_killing_time_threshold_ms": "120000",  # a reader takes two seconds to start again
    "RAY_enable_metrics_collection": "0",
    "RAY_process_group_cleanup_enabled": "0",  # or each worker would leave the group that the supervisor ends
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # nothing preempts this machine, and it takes a second to start
}


def in_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def for_a_cluster() -> dict[str, str]:
    return TRAIN_DEFAULTS | dict(os.environ)


def for_a_private_ray(folder: Path) -> dict[str, str]:
    """Its home is `folder`, for the reason that `ray_nodes.start_private` gives."""
    own = {
        "HOME": str(folder),
        "RAY_TMPDIR": str(folder),
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "PYTHONUSERBASE": site.getuserbase(),  # where `pip install --user` put Ray, which Python finds through HOME
    }
    return _without_addresses(for_a_cluster()) | PRIVATE | own


def for_the_jobs_client() -> dict[str, str]:
    return {"RAY_AUTH_MODE": "token"} | _without_addresses(dict(os.environ))


def _without_addresses(env: dict[str, str]) -> dict[str, str]:
    """Either would override the address that we give."""
    return {name: value for name, value in env.items() if name not in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")}
