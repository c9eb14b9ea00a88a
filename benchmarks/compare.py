"""riskheads and its peers side by side: `python -m benchmarks.compare [--only PATTERN] [--repeats N]`.

Each contender runs as a whole process on a small and a large input. The steady rate is the extra rows
over the extra time, and start-up is what is left of the small run.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import astuple, dataclass
from pathlib import Path
from statistics import median

import torch

from benchmarks import inputs
from benchmarks.inputs import WORK
from benchmarks.measure import Measured, measure
from benchmarks.peers.common import BATCH, EPOCHS, ROW_SHAPES
from heads.compute.precision import has_bf16

RISKHEADS = [sys.executable, "-m", "pipelines"]
PEERS = {"Ray": "textbook_ray", "loop": "loop", "Daft": "with_daft"}
DAFT = WORK / "daft"
RESULTS = WORK / "results.json"
VAL_SHARE = 0.1
ON_RAY = "cache, on Ray"
NATIVE_BF16 = has_bf16(torch.device("cpu"))  # where it is emulated, no competent user would ask for it
BEST = "bf16" if NATIVE_BF16 else "fp32"


@dataclass(frozen=True)
class Case:
    action: str
    kind: str
    who: str
    variant: str  # a peer's precision; for riskheads, "direct" or some use of its cache
    rows: tuple[int, int]
    dtype: str = "float32"
    epochs: tuple[int, int] = (EPOCHS, EPOCHS)

    @property
    def job(self) -> str:
        return f"{self.action} {self.kind}" + (" fp16 files" if self.dtype == "float16" else "")

    @property
    def sizes(self) -> list[tuple[int, int]]:
        return list(zip(self.rows, self.epochs, strict=True))

    def __str__(self) -> str:
        return f"{self.job}: {self.who} {self.variant}"


def clips(few: int, many: int) -> tuple[int, int]:
    """Sizes for a contender that computes in bf16 if it can, and is about three times as slow if not."""
    return (few, many) if NATIVE_BF16 else (max(256, few // 768 * 256), many // 768 * 256)


# Sizes give each contender five to fifteen seconds of extra work on two cores.
CASES = [
    *(Case("score", "danger", "riskheads", variant, clips(2048, 34816)) for variant in ("cache", ON_RAY)),
    Case("score", "danger", "riskheads", "direct", clips(1024, 21504)),
    *(Case("score", "danger", who, "fp32", (512, 5120)) for who in PEERS),
    *(Case("score", "danger", who, "bf16", (512, 10240)) for who in PEERS if NATIVE_BF16),
    Case("score", "danger", "riskheads", "direct", clips(2048, 22528), "float16"),
    *(Case("score", "danger", who, BEST, (512, 5120), "float16") for who in ("loop", "Daft")),
    *(Case("import", "danger", "riskheads", "direct", (1024, 21504), dtype) for dtype in ("float32", "float16")),
    Case("train", "danger", "riskheads", "cache", clips(1024, 6144)),
    Case("train", "danger", "riskheads", "cache, further epochs", clips(3072, 3072), epochs=(EPOCHS, 3 * EPOCHS)),
    *(Case("train", "danger", who, "fp32", (256, 1280)) for who in ("Ray", "loop")),
    *(Case("train", "danger", who, "bf16", (256, 2048)) for who in ("Ray", "loop") if NATIVE_BF16),
    *(Case("score", "probability", "riskheads", variant, (81920, 1_310_720)) for variant in ("cache", ON_RAY)),
    Case("score", "probability", "riskheads", "direct", (1024, 20480)),
    *(Case("score", "probability", who, "fp32", (512, 15360)) for who in PEERS),
    *(Case("score", "pooled", who, "fp32", (81920, 1_064_960)) for who in PEERS),
    Case("import", "probability", "riskheads", "direct", (1024, 20480)),
    Case("train", "probability", "riskheads", "cache", (16384, 344_064)),
    *(Case("train", "probability", who, "fp32", (256, 5120)) for who in ("Ray", "loop")),
    *(Case("train", "pooled", who, "fp32", (16384, 180_224)) for who in ("Ray", "loop")),
]


def run_once(case: Case, rows: int, epochs: int) -> Measured:
    scratch = WORK / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    out, env = scratch / "out", os.environ | {"DO_NOT_TRACK": "1", "DAFT_ANALYTICS_ENABLED": "0"}
    data = inputs.cached(case.kind, rows) if "cache" in case.variant else inputs.parquet(case.kind, rows, case.dtype)
    inputs.warm(data)
    if case.who != "riskheads":
        env |= {"PYTHONPATH": str(DAFT)} if case.who == "Daft" else {}
        module = f"benchmarks.peers.{PEERS[case.who]}"
        return measure([sys.executable, "-m", module, case.action, case.kind, case.variant, data, out], env)
    head = inputs.head_of(case.kind)
    settings = [f"train.epochs={epochs}", f"train.batch_size={BATCH}", "train.test_share=0"]
    arguments = {
        "score": ["score", f"{head}/1", data, "--to", out, "--rescore"],
        "import": ["import", head, data, "--to", out, "--dtype", "bf16"],
        "train": ["train", head, data, "--name", f"run-{os.urandom(4).hex()}", *(f"--set={s}" for s in settings)],
    }[case.action]
    shape = ["--shape", ",".join(map(str, ROW_SHAPES[case.kind]))] if case.variant == "direct" else []
    arguments += [f"--workers={os.cpu_count()}"] if case.variant == ON_RAY else []
    return measure([*RISKHEADS, *arguments, *shape, "--workspace", WORK / "workspace"], env)


def summary(case: Case, runs: list[list[Measured]]) -> dict[str, object]:
    # Only riskheads validates. Its validation rows cost time and earn no credit.
    share = 1 - VAL_SHARE * (case.who == "riskheads")
    few, many = (rows * (epochs * share if case.action == "train" else 1) for rows, epochs in case.sizes)
    small, large = (median(run[size].seconds for run in runs) for size in (0, 1))
    rate = (many - few) / (large - small)
    return {
        "job": case.job,
        "who": f"{case.who} {case.variant}",
        "rows_per_second": rate,
        "startup_seconds": small - few / rate,
        "peak_gb": median(run[1].peak_gb for run in runs),
        "runs": len(runs),
    }


def prepare_workspace() -> None:
    shutil.rmtree(WORK / "workspace", ignore_errors=True)
    for head in ("danger", "probability"):
        measure([*RISKHEADS, "register", head, inputs.weights(head), "--name", head, "--workspace", WORK / "workspace"])


def draw(results: list[dict], file: Path) -> None:
    from matplotlib.figure import Figure

    jobs = ["score danger", "train danger", "score probability", "train probability"]
    canvas = Figure(figsize=(10, 5.5), layout="constrained")
    for axes, job in zip(canvas.subplots(2, 2).flat, jobs, strict=True):
        entries = [entry for entry in results if entry["job"] in (job, job.replace("probability", "pooled"))]
        rates = {
            entry["who"] + ", given pooled" * ("pooled" in entry["job"]): entry["rows_per_second"] for entry in entries
        }
        names = sorted(rates, key=rates.__getitem__)
        bars = axes.barh(
            names,
            [rates[name] for name in names],
            color=["#2563eb" if "riskheads" in name else "#b6bcc6" for name in names],
        )
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(title=f"{job}, rows/s", xticks=[], xmargin=0.22)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    canvas.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression, such as 'score danger: (riskheads|loop)'")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--add", action="store_true", help="add these runs to the earlier ones")
    options = parser.parse_args()
    WORK.mkdir(exist_ok=True)
    cases = [case for case in CASES if re.search(options.only, str(case))]
    if any(case.who == "Daft" for case in cases) and not DAFT.exists():  # it wants another pyarrow than MLflow does
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", DAFT, "daft"], check=True)
    if cases:
        prepare_workspace()
    runs = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    runs |= {} if options.add else {str(case): [] for case in cases}
    for case in cases * options.repeats:  # round by round, so that a slow spell of the machine hits everyone
        pair = [astuple(run_once(case, *size)) for size in case.sizes]
        runs.setdefault(str(case), []).append(pair)
        RESULTS.write_text(json.dumps(runs))
        print(
            case, f"{summary(case, [[Measured(*one) for one in pair]])['rows_per_second']:,.0f}", pair, file=sys.stderr
        )
    measured = {name: [[Measured(*one) for one in pair] for pair in pairs] for name, pairs in runs.items()}
    ordered = [summary(case, measured[str(case)]) for case in CASES if measured.get(str(case))]
    print("| job | contender | rows/s | start-up, s | peak GB | runs |\n|---|---|--:|--:|--:|--:|")
    for entry in ordered:
        print(
            "| {job} | {who} | {rows_per_second:,.0f} | {startup_seconds:.1f} | {peak_gb:.1f} | {runs} |".format(
                **entry
            )
        )
    draw(ordered, WORK / "speed.png")


if __name__ == "__main__":
    main()
