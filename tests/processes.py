"""Starting, watching and killing our own processes, and no others."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def until(condition, seconds=120, while_running=None):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited too long"
        assert while_running is None or while_running.poll() is None, while_running.communicate()
        time.sleep(0.05)
    return found


def family(process, title=""):
    """The live descendants whose command line has `title` in it."""
    found = []
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.Error):
                found += [child] if title in " ".join(child.cmdline()) else []
    return found


def alive(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(is_alive, processes))


def kill_family(process):
    for member in [process, *family(process)]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@contextmanager
def server(module, port, folder, env=None):
    """`python -m MODULE...`, from when it listens on `port`."""
    # Commands such as `mlflow models serve` look for their helpers on the PATH.
    environment = (
        os.environ | {"PATH": str(Path(sys.executable).parent) + os.pathsep + os.environ["PATH"]} | (env or {})
    )
    with (folder / f"server-{port}.log").open("a") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", *map(str, module)], stdout=log, stderr=log, cwd=folder, env=environment
        )
    try:
        if port:
            until(lambda: listens(port), while_running=process)
        yield process
    finally:
        kill_family(process)


def mlflow(port, folder):
    stores = ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db", "--artifacts-destination", folder / "artifacts"]
    command = ["mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", 1, *stores]
    return server(command, port, folder, {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"})


def private_ray(home):
    """The environment for a Ray that stays on loopback and asks no metadata service where it is."""
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
    }
