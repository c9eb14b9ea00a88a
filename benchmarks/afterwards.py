"""`monitor`, shadow scoring, `review` and `forget`, timed once each: `python -m benchmarks.afterwards [PATTERN]`.

NANNYML_PYTHON and EVIDENTLY_PYTHON name the interpreters that have those peers, whose dependencies clash with ours.
"""

import os
import re
import shutil
import sys
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.torch
import torch

import riskheads
from benchmarks.compare import RISKHEADS
from benchmarks.inputs import WORK
from benchmarks.measure import Measured, measure
from benchmarks.rest import Timings, here
from heads.rows.sequences import tensor_to_lists
from pipelines.features.specs import make_spec

FOLDER = WORK / "afterwards"


def command(*arguments: object) -> Measured:
    return measure([*RISKHEADS, *arguments])


def adopt(head: str, width: int, **options: object) -> None:
    """A champion and a challenger, with random weights."""
    for _ in range(2):
        safetensors.torch.save_file(
            make_spec(head, options).with_width(width).task.build().state_dict(), "w.safetensors"
        )
        version = riskheads.register(
            head, "w.safetensors", name=head, settings={f"head.{k}": v for k, v in options.items()}
        )
        if version.model_version == 1:
            riskheads.promote(head, force=True)


def nights_of(count: int, rows: int) -> Timings:
    adopt("probability", 8, classes="ok,late")
    Path("nightly.yaml").write_text("models: [{name: probability, data: 'in/{date}', to: out}]")
    rng, ids = np.random.default_rng(0), pa.array([f"C{number:08d}" for number in range(rows)])
    Path("labels").mkdir()
    for night in (date(2020, 1, 1) + timedelta(days) for days in range(count)):
        keys = {"customer_id": ids, "as_of": pa.repeat(night, rows)}
        Path(f"in/{night}").mkdir(parents=True)
        pq.write_table(
            pa.table(keys | {"pooled": tensor_to_lists(rng.standard_normal((rows, 8), np.float32))}),
            f"in/{night}/a.parquet",
        )
        pq.write_table(
            pa.table(keys | {"label": np.where(rng.random(rows) < 0.025, "late", "ok")}), f"labels/{night}.parquet"
        )
        riskheads.nightly("nightly.yaml", date=night)
    size, last = f"{count} nights of {rows:,}", Path(f"labels/{night}.parquet")
    for peer in ("nannyml", "evidently"):
        if python := os.environ.get(f"{peer.upper()}_PYTHON"):
            yield (
                f"{peer}, {size}",
                measure([python, Path(__file__).parent / f"peers/with_{peer}.py", "out", "labels", "page.html"]),
            )
    yield f"`monitor`, {size}", command("monitor", "out", "--labels=labels")
    pq.write_table(pq.read_table(last)[1:], last)
    yield "the same with one night's labels changed", command("monitor", "out", "--labels=labels")
    yield "the same in Python, with nothing changed", here(lambda: riskheads.monitor("out", labels="labels"))


def monitor_few() -> Timings:
    return nights_of(11, 10_000)


def monitor_many() -> Timings:
    return nights_of(180, 10_000)


def monitor_large() -> Timings:
    return nights_of(7, 1_000_000)


def customers() -> Timings:
    adopt("probability", 1024)
    Path("in").mkdir()
    for part in range(20):
        states = tensor_to_lists(torch.randn(500, 70, 1024).half().numpy())
        table = pa.table({"customer_id": range(500 * part, 500 * part + 500), "hidden_states": states})
        pq.write_table(table, f"in/{part}.parquet", row_group_size=100, use_dictionary=False, compression="none")
    for shadow in ("false", "true"):
        Path("nightly.yaml").write_text(f"models: [{{name: probability, data: in, to: out, shadow: {shadow}}}]")
        shutil.rmtree(".riskheads/scores", ignore_errors=True)
        yield f"`nightly`, 10,000 customers in 1.4 GB of files, shadow: {shadow}", command("nightly", "nightly.yaml")
    yield "`review`, their top 200", command("review", "probability", "in", "--to=queue.csv")


def clips() -> Timings:
    adopt("danger", 10240)
    with riskheads.CacheWriter("cache", "danger") as writer:
        for ids in np.arange(8192).reshape(-1, 256):
            writer.write(clip_id=ids, video_id=ids // 16, belief_content=torch.randn(256, 8, 10240).bfloat16())
    yield "`score`, 8,192 clips", command("score", "danger", "cache", "--to=out")
    yield "`review`, their top 200 videos", command("review", "danger", "cache", "--to=queue.csv")
    Path("ids.csv").write_text("video_id\n7\n")
    yield "`forget`, one of those videos", command("forget", "cache", "--ids=ids.csv", "--scores=out")


def forget_customers() -> Timings:
    adopt("probability", 128)
    with riskheads.CacheWriter("cache", "probability") as writer:
        for ids in np.arange(2_000_000).reshape(-1, 50_000):
            writer.write(customer_id=ids, as_of=date(2020, 1, 1), pooled=torch.randn(len(ids), 128))
    riskheads.score("probability", "cache", to="out")
    Path("ids.csv").write_text("\n".join(["customer_id", *map(str, range(0, 2_000_000, 2000))]))
    yield (
        "`forget`, 1,000 of 2 million customers, in every file of 1 GB",
        command("forget", "cache", "--ids=ids.csv", "--scores=out"),
    )
    yield "`review`, the top 200 of the others", command("review", "probability", "cache", "--to=queue.csv")


def main() -> None:
    print("| job | seconds | peak GB |\n|---|--:|--:|")
    for group in (monitor_few, monitor_many, monitor_large, customers, clips, forget_customers):
        if re.search("".join(sys.argv[1:]), group.__name__):
            shutil.rmtree(FOLDER, ignore_errors=True)
            FOLDER.mkdir(parents=True)
            os.chdir(FOLDER)
            for name, found in group():
                print(f"| {name} | {found.seconds:.1f} | {found.peak_gb:.1f} |".replace("nan |", "|"), flush=True)


if __name__ == "__main__":
    main()
