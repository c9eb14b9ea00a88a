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

from benchmarks import inputs
from benchmarks.inputs import WORK
from benchmarks.measure import Measured, measure
from benchmarks.peers.common import BATCH, EPOCHS, ROW_SHAPES

RISKHEADS = [sys.executable, "-m", "pipelines"]
PEERS = {"Ray": "textbook_ray", "loop": "loop", "Daft": "with_daft"}
DAFT = WORK / "daft"
RESULTS = WORK / "results.json"
VAL_SHARE = 0.1


@dataclass(frozen=True)
class Case:
    action: str
    kind: str
    who: str
    variant: str  # a peer's precision; for riskheads, cache or direct
    rows: tuple[int, int]
    dtype: str = "float32"

    @property
    def job(self) -> str:
        return f"{self.action} {self.kind}" + (" fp16 files" if self.dtype == "float16" else "")

    def __str__(self) -> str:
        return f"{self.job}: {self.who} {self.variant}"


# Sizes give each contender five to ten seconds of extra work on two cores.
CASES = [
    Case("score", "danger", "riskheads", "cache", (2048, 34816)),
    Case("score", "danger", "riskheads", "direct", (1024, 21504)),
    *(Case("score", "danger", who, "fp32", (512, 5120)) for who in PEERS),
    *(Case("score", "danger", who, "bf16", (512, 10240)) for who in PEERS),
    Case("score", "danger", "riskheads", "direct", (2048, 22528), "float16"),
    Case("score", "danger", "loop", "bf16", (512, 5120), "float16"),
    Case("score", "danger", "Daft", "bf16", (512, 10240), "float16"),
    Case("import", "danger", "riskheads", "direct", (1024, 21504)),
    Case("train", "danger", "riskheads", "cache", (1024, 6144)),
    *(Case("train", "danger", who, "fp32", (256, 1280)) for who in ("Ray", "loop")),
    *(Case("train", "danger", who, "bf16", (256, 2048)) for who in ("Ray", "loop")),
    Case("score", "probability", "riskheads", "cache", (81920, 1_310_720)),
    Case("score", "probability", "riskheads", "direct", (1024, 31744)),
    *(Case("score", "probability", who, "fp32", (512, 15360)) for who in PEERS),
    *(Case("score", "pooled", who, "fp32", (81920, 1_064_960)) for who in PEERS),
    Case("import", "probability", "riskheads", "direct", (1024, 31744)),
    Case("train", "probability", "riskheads", "cache", (16384, 344_064)),
    *(Case("train", "probability", who, "fp32", (256, 5120)) for who in ("Ray", "loop")),
    *(Case("train", "pooled", who, "fp32", (16384, 180_224)) for who in ("Ray", "loop")),
]


def run_once(case: Case, rows: int) -> Measured:
    scratch = WORK / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    out, env = scratch / "out", os.environ | {"DO_NOT_TRACK": "1", "DAFT_ANALYTICS_ENABLED": "0"}
    data = inputs.cached(case.kind, rows) if case.variant == "cache" else inputs.parquet(case.kind, rows, case.dtype)
    inputs.warm(data)
    if case.who != "riskheads":
        env |= {"PYTHONPATH": str(DAFT)} if case.who == "Daft" else {}
        module = f"benchmarks.peers.{PEERS[case.who]}"
        return measure([sys.executable, "-m", module, case.action, case.kind, case.variant, data, out], env)
    head = inputs.head_of(case.kind)
    settings = [f"train.epochs={EPOCHS}", f"train.batch_size={BATCH}", "train.test_share=0"]
    arguments = {
        "score": ["score", f"{head}/1", data, "--to", out, "--rescore"],
        "import": ["import", head, data, "--to", out, "--dtype", "bf16"],
        "train": ["train", head, data, "--name", f"run-{os.urandom(4).hex()}", *(f"--set={s}" for s in settings)],
    }[case.action]
    shape = ["--shape", ",".join(map(str, ROW_SHAPES[case.kind]))] if case.variant == "direct" else []
    # The default layout for a large input. Unasked, the small one would skip Ray, and the two would not compare.
    arguments += [] if case.action == "train" else [f"--workers={os.cpu_count()}"]
    return measure([*RISKHEADS, *arguments, *shape, "--workspace", WORK / "workspace"], env)


def summary(case: Case, runs: list[list[Measured]]) -> dict[str, object]:
    # Only riskheads validates. Its validation rows cost time and earn no credit.
    passes = EPOCHS * (1 - VAL_SHARE * (case.who == "riskheads")) if case.action == "train" else 1
    few, many = (rows * passes for rows in case.rows)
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
        pair = [astuple(run_once(case, rows)) for rows in case.rows]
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
