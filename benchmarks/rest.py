"""Everything that the comparison leaves out, timed once each: `python -m benchmarks.rest [PATTERN]`."""

import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.torch
import torch

from benchmarks import inputs
from benchmarks.compare import RISKHEADS, prepare_workspace
from benchmarks.inputs import WORK
from benchmarks.measure import Measured, measure
from heads import DangerHead
from heads.rows.sequences import tensor_to_lists
from pipelines import CacheWriter
from pipelines.features.discovery import discover
from pipelines.scoring.store import TASK_BYTES
from pipelines.storage.location import Location
from pipelines.storage.shard import pack

SCRATCH = WORK / "scratch"
Timings = Iterator[tuple[str, Measured]]


def riskheads(*arguments: object) -> Measured:
    return measure([*RISKHEADS, *arguments, "--workspace", WORK / "workspace"])


def here(action: Callable[[], object]) -> Measured:
    started = time.perf_counter()
    action()
    return Measured(time.perf_counter() - started, float("nan"))


def small_jobs() -> Timings:
    data = inputs.parquet("danger", 100)
    yield "`--help`", measure([*RISKHEADS, "--help"])
    yield "`score`, 100 clips", riskheads("score", "danger/1", data, "--shape=8,10240", "--to", SCRATCH / "ours")
    peer = [sys.executable, "-m", "benchmarks.peers.textbook_ray", "score", "danger", "fp32", data, SCRATCH / "ray"]
    yield "textbook Ray, 100 clips", measure(peer)


def incremental() -> Timings:
    cache = shutil.copytree(
        inputs.cached("danger", 34816),
        SCRATCH / "cache",
        copy_function=os.symlink,
        ignore=shutil.ignore_patterns("swept"),
    )
    inputs.warm(cache)
    score = partial(riskheads, "score", "danger/1", cache, "--to", SCRATCH / "out")
    yield "`score`, 34,816 clips", score("--rescore")
    with CacheWriter(cache, "danger", dtype="bf16") as writer:
        writer.write(clip_id=-np.arange(1, 349), belief_content=torch.randn(348, 8, 10240))
    yield "the same with 1% more", score()
    yield "the same with nothing new", score()
    yield "`inspect`, the same", riskheads("inspect", cache)


def writer() -> Timings:
    features = torch.randn(256, 8, 10240, dtype=torch.bfloat16)

    def write() -> None:
        with CacheWriter(SCRATCH / "cache", "danger") as writer:
            for start in range(0, 10240, 256):
                writer.write(clip_id=np.arange(start, start + 256), belief_content=features)

    yield "`CacheWriter`, 10,240 clips", here(write)


def evaluation() -> Timings:
    inputs.warm(data := inputs.cached("pooled", 1_310_720))
    yield "`evaluate` and its report, 1.3 million customers", riskheads("evaluate", "probability/1", data)
    yield "the same, already scored", riskheads("evaluate", "probability/1", data)


def pyfunc() -> Timings:
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    import mlflow.pyfunc
    import pandas as pd

    mlflow.set_tracking_uri(f"sqlite:///{WORK}/workspace/mlflow/mlflow.db")
    del os.environ["MLFLOW_TRACKING_URI"]
    model, clips = mlflow.pyfunc.load_model("models:/danger/1"), inputs.block("danger")[0]
    yield "pyfunc, 256 clips in a DataFrame", here(lambda: model.predict(pd.DataFrame({"belief_content": list(clips)})))
    yield "pyfunc, 256 clips in a dict", here(lambda: model.predict({"belief_content": clips}))


def tiny_files() -> Timings:
    (folder := SCRATCH / "in").mkdir()
    pooled = tensor_to_lists(inputs.block("pooled")[0][:4])
    for index in range(10_000):
        pq.write_table(
            pa.table({"customer_id": range(4 * index, 4 * index + 4), "pooled": pooled}), folder / f"{index}.parquet"
        )
    yield "`score`, 10,000 files of 4 customers", riskheads("score", "probability/1", folder, "--to", SCRATCH / "out")
    yield "the same with nothing new", riskheads("score", "probability/1", folder, "--to", SCRATCH / "out")
    yield "`import`, the same", riskheads("import", "probability", folder, "--to", SCRATCH / "cache")


def planning() -> Timings:
    for index in range(100_000):
        (folder := SCRATCH / f"in/{index // 1000}").mkdir(parents=True, exist_ok=True)
        (folder / f"{index}.parquet").touch()
    yield (
        "planning 100,000 files",
        measure([sys.executable, "-c", f"from benchmarks.rest import plan; plan({str(SCRATCH)!r})"]),
    )


def plan(folder: str) -> None:
    data = discover([Location.of(folder)])
    print(data.digest, len(pack(data.shards, TASK_BYTES)))


def odd_shapes() -> Timings:
    table = pq.read_table(inputs.parquet("danger", 256))
    pq.write_table(pa.concat_tables([table] * 16), SCRATCH / "one.parquet", use_dictionary=False, compression="none")
    yield (
        "`score`, 4,096 clips in one 1.3 GB row group",
        riskheads("score", "danger/1", SCRATCH / "one.parquet", "--shape=8,10240", "--to", SCRATCH / "out"),
    )
    safetensors.torch.save_file(DangerHead(1536).state_dict(), SCRATCH / "narrow.safetensors")
    riskheads("register", "danger", SCRATCH / "narrow.safetensors", "--name=narrow")
    with CacheWriter(SCRATCH / "cache", "danger") as writer:
        writer.write(clip_id=range(50_000), belief_content=torch.randn(1, 8, 1536).bfloat16().expand(50_000, -1, -1))
    yield (
        "`score`, 50,000 clips of [8, 1536]",
        riskheads("score", "narrow/1", SCRATCH / "cache", "--to", SCRATCH / "out"),
    )


def videos() -> Timings:
    """The same frames as whole videos, and as the clips that a user would cut from them."""
    count, frames = 16, 4096
    (source := SCRATCH / "in").mkdir()
    at = np.arange(0, frames, 2)[:, None] + np.arange(-7, 1)
    with CacheWriter(SCRATCH / "clips", "danger") as writer:
        for number in range(count):
            features = torch.randn(frames, 10240).bfloat16()
            safetensors.torch.save_file({"belief_content": features}, source / f"{number}.safetensors")
            ids = np.arange(len(at)) + number * frames
            writer.write(clip_id=ids, belief_content=features[at.clip(min=0)], valid_frames=at >= 0)
    cut = ("--window=8", "--stride=2", "--fps=10")
    yield (
        f"`import`, {count} videos of {frames:,} frames",
        riskheads("import", "danger", source, *cut, "--to", SCRATCH / "windows"),
    )
    score = partial(riskheads, "score", "danger/1", "--rescore", "--to", SCRATCH / "out")
    for name, options in (("clips", ()), ("windows", ("--alerts", SCRATCH / "alerts")), ("in", cut)):
        inputs.warm(SCRATCH / name)
        gigabytes = sum(file.stat().st_size for file in (SCRATCH / name).rglob("*")) / 1e9
        yield f"`score`, {count * len(at):,} from {name}/, {gigabytes:.3f} GB", score(SCRATCH / name, *options)
    yield "`score`, 100 clips", score(inputs.parquet("danger", 100), "--shape=8,10240")


def object_storage() -> Timings:
    """Against the server that AWS_ENDPOINT_URL names, in the bucket or folder RISKHEADS_BENCH_S3."""
    if not (uri := os.environ.get("RISKHEADS_BENCH_S3")):
        return
    root = Location.of(uri) / uuid.uuid4().hex
    (source := SCRATCH / "in").mkdir()
    table, cache = pq.read_table(inputs.parquet("danger", 256)), root / "cache"
    for start in range(0, 5120, 256):  # a cache would keep just one of several identical files
        distinct = table.set_column(0, "clip_id", [np.arange(start, start + 256)])
        pq.write_table(distinct, source / f"{start}.parquet", use_dictionary=False, compression="none")
    try:
        for place, to, out in (("S3", cache, root / "out"), ("local files", SCRATCH / "cache", SCRATCH / "out")):
            yield (
                f"`import`, 5,120 clips to {place}",
                riskheads("import", "danger", source, "--shape=8,10240", "--dtype=bf16", "--to", to),
            )
            yield f"`score`, the same on {place}", riskheads("score", "danger/1", to, "--to", out, "--rescore")
            yield "the same with nothing new", riskheads("score", "danger/1", to, "--to", out)
    finally:
        root.delete_folder()


def memory() -> Timings:
    for rows in (3584, 35840):
        cache = SCRATCH / f"cache-{rows}"
        with CacheWriter(cache, "danger", dtype="bf16") as writer:
            for start in range(0, rows, 256):
                writer.write(
                    clip_id=range(start, start + 256),
                    belief_content=inputs.block("danger")[0],
                    danger=inputs.block("danger")[1],
                )
        yield (
            f"`train`, one epoch of {rows:,} clips",
            riskheads("train", "danger", cache, "--name=memory", "--set=train.epochs=1", "--set=train.batch_size=256"),
        )
        yield f"`score`, {rows:,} clips", riskheads("score", "danger/1", cache, "--to", SCRATCH / "out")
        shutil.rmtree(cache)
        yield (
            f"`import`, {rows:,} clips",
            riskheads(
                "import", "danger", inputs.parquet("danger", rows), "--shape=8,10240", "--dtype=bf16", "--to", cache
            ),
        )


def main() -> None:
    WORK.mkdir(exist_ok=True)
    prepare_workspace()
    print("| job | seconds | peak GB |\n|---|--:|--:|")
    groups = (
        small_jobs,
        incremental,
        writer,
        evaluation,
        pyfunc,
        tiny_files,
        planning,
        odd_shapes,
        videos,
        object_storage,
        memory,
    )
    for group in groups:
        if re.search("".join(sys.argv[1:]), group.__name__):
            shutil.rmtree(SCRATCH, ignore_errors=True)
            SCRATCH.mkdir()
            for name, found in group():
                print(f"| {name} | {found.seconds:.1f} | {found.peak_gb:.1f} |".replace("nan", ""), flush=True)


if __name__ == "__main__":
    main()
