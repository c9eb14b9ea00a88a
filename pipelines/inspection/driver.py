"""`inspect`: what a cache or some files hold, and what is wrong with them."""

import numpy as np

from heads.catalog import HEADS
from heads.spec import SettingValues
from pipelines.base.errors import DataError
from pipelines.features.compatibility import fit_to_data
from pipelines.features.discovery import Data, discover
from pipelines.features.read_options import ReadOptions
from pipelines.features.reader import Reader, column_names
from pipelines.features.specs import make_spec
from pipelines.inspection.results import FeatureShape, InspectResult
from pipelines.inspection.worker import Counts, Inspector
from pipelines.keys.repeats import count_repeats
from pipelines.runtime.pool import run_tasks
from pipelines.session import Session
from pipelines.storage.location import Location
from pipelines.storage.shard import pack

TASK_BYTES = 128 << 20
SHAPES_SHOWN = 100


def inspect(
    session: Session, root: Location, head: str | None, head_options: SettingValues, options: ReadOptions
) -> InspectResult:
    data = discover([root])
    spec, backbone = fit_to_data(make_spec(head or _guess_head(data, options), head_options), data, options)
    counts = Counts()
    tasks = pack(data.shards, TASK_BYTES)
    for of_task in run_tasks(session.cluster, Inspector(Reader(spec, options)), tasks, "Inspecting"):
        counts.add(of_task)
    rows = counts.shapes.total()
    return InspectResult(
        head=spec.kind,
        cache=all(shard.cached for shard in data.shards),
        backbone=backbone,
        **spec.options.of_cache(),
        files=len({shard.file for shard in data.shards}),
        files_passed_over=data.names_passed_over(),
        bytes=sum(shard.size for shard in data.shards),
        rows=rows,
        features=[
            FeatureShape(dtype=kind.dtype, shape=list(kind.shape), rows=count)
            for kind, count in counts.shapes.most_common(SHAPES_SHOWN)
        ],
        columns=counts.columns,
        labels=dict(counts.labels.most_common(100)),
        rows_unlabelled=rows - counts.labels.total(),
        rows_repeated=count_repeats(np.concatenate(counts.keys)),
        rows_rejected=counts.problems.total(),
        problems=dict(counts.problems.most_common()),
    )


def _guess_head(data: Data, options: ReadOptions) -> str:
    if data.layouts:
        return next(iter(data.layouts.values())).head
    first = next((shard for shard in data.shards if column_names(shard)), None)
    if first is None:
        raise DataError(f"The input {data} is empty: it has no rows.", "Check the job that wrote it.")
    names = column_names(first)
    for head in HEADS.values():
        ours = options.our_names(names, head.columns.known, first.file)
        if ours.keys() & {head.columns.id, head.columns.group, *head.columns.features}:
            return head.kind
    raise DataError(
        f"Can't tell which head {first.file} is for: it has {', '.join(names)}.",
        "Give --head, and --column ours=theirs.",
    )
