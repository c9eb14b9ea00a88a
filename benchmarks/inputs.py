"""Benchmark inputs: one block of random rows, repeated to any size. Made once, and kept in the work folder."""

import os
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.torch
import torch

from benchmarks.peers.common import ROW_SHAPES, Job
from pipelines import CacheWriter

BLOCK_ROWS = {"danger": 256, "probability": 256, "pooled": 16384}
WORK = Path(os.environ.get("RISKHEADS_BENCH_DIR", Path(__file__).parent / ".work"))


def job_for(kind: str) -> Job:
    return Job("", kind, "", "", "")


def head_of(kind: str) -> str:
    return "danger" if kind == "danger" else "probability"


@cache
def block(kind: str) -> tuple[np.ndarray, np.ndarray]:
    rng, rows = np.random.default_rng(0), BLOCK_ROWS[kind]
    labels = rng.random((rows, 8), np.float32) if kind == "danger" else rng.integers(0, 3, rows)
    return rng.standard_normal((rows, *ROW_SHAPES[kind]), np.float32), labels


def parquet(kind: str, rows: int, dtype: str = "float32") -> Path:
    """Flat fixed-size lists with no compression or dictionary: what the peers read fastest. Files are hard links."""
    folder = WORK / f"{kind}-{dtype}-{rows}"
    if not folder.exists():
        size = min(rows, BLOCK_ROWS[kind])
        original = WORK / f"{kind}-{dtype}-{size}.parquet"
        if not original.exists():
            features, labels = (array[:size] for array in block(kind))
            columns = [np.arange(size), _lists(features.astype(dtype)), _lists(labels) if labels.ndim > 1 else labels]
            table = pa.table(columns, job_for(kind).columns)
            pq.write_table(table, original, compression="none", use_dictionary=False, write_statistics=False)
        folder.mkdir()
        for index in range(rows // size):
            os.link(original, folder / f"{index:04d}.parquet")
    return folder


def _lists(array: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(pa.array(array.ravel()), array[0].size)


def cached(kind: str, rows: int) -> Path:
    """A bf16 cache. For customers that means pooled fp32 vectors, whatever the features were."""
    kind = "danger" if kind == "danger" else "pooled"
    folder = WORK / f"{kind}-cache-{rows}"
    if not folder.exists():
        (key, feature, label), (features, labels) = job_for(kind).columns, block(kind)
        with CacheWriter(folder, head_of(kind), dtype="bf16") as writer:
            for start in range(0, rows, len(features)):
                ids = np.arange(start, min(rows, start + len(features)))
                writer.write(**{key: ids, feature: features[: len(ids)], label: labels[: len(ids)]})
    return folder


def warm(folder: Path) -> None:
    """Bring the files into the page cache, so that the disk is not what gets measured."""
    buffer = bytearray(8 << 20)
    for file in {file.stat().st_ino: file for file in folder.glob("*.parquet")}.values():
        with file.open("rb", buffering=0) as content:
            while content.readinto(buffer):
                pass


def weights(kind: str) -> Path:
    torch.manual_seed(0)
    file = WORK / f"{head_of(kind)}.safetensors"
    safetensors.torch.save_file(job_for(kind).head().state_dict(), file)
    return file
