"""A program with its own MLflow run, Ray and child process, which calls riskheads and finds them as before."""

import logging
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import mlflow
import psutil
import pyarrow as pa
import ray
import sklearn.metrics  # noqa: F401 (it sets variables of its own on import)
import torch

import riskheads


@ray.remote
class Counter:
    count = 0

    def add(self):
        self.count += 1
        return self.count


def state():
    return {
        "environment": dict(os.environ),
        "folder": Path.cwd(),
        "children": {child.pid for child in psutil.Process().children()},
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)],
        "streams": (sys.stdout, sys.stderr, os.fstat(1).st_ino, os.fstat(2).st_ino),
        "path": list(sys.path),
        "threads": (torch.get_num_threads(), pa.cpu_count()),
        "random numbers": torch.get_rng_state().tolist(),
        "logging": (logging.getLogRecordFactory(), list(logging.root.handlers), logging.getLogger("mlflow").level),
        "warnings": list(warnings.filters),
        "mlflow": (mlflow.get_tracking_uri(), mlflow.get_registry_uri(), mlflow.active_run().info.run_id),
        "ray": ray.get_runtime_context().gcs_address,
    }


def main():
    ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
    counter = Counter.remote()
    assert ray.get(counter.add.remote()) == 1
    child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    mlflow.set_tracking_uri(f"sqlite:///{Path.cwd()}/mine.db")
    del os.environ["MLFLOW_TRACKING_URI"]  # which that call exports, and which would send our runs there too
    with mlflow.start_run() as run:
        before = state()
        print("calling", file=sys.stderr, flush=True)
        trained = riskheads.train("probability", "in.parquet", name="fraud", settings={"train.epochs": 2})
        riskheads.evaluate(trained.model, "in.parquet")
        assert riskheads.score(trained.model, "in.parquet", to="out").rows_in == 300
        print("called", file=sys.stderr, flush=True)
        after = state()
        assert not (changed := {name: (before[name], after[name]) for name in before if before[name] != after[name]}), (
            changed
        )
        mlflow.log_metric("mine", 1)
    [only] = mlflow.search_runs(search_all_experiments=True, output_format="list")
    assert (only.info.run_id, only.data.metrics) == (run.info.run_id, {"mine": 1})
    assert (ray.get(counter.add.remote()), child.communicate(b"alive")[0]) == (2, b"alive")
    ray.shutdown()


if __name__ == "__main__":
    main()
