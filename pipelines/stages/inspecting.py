"""`inspect`: what a cache or some files hold, and what is wrong with them."""

from typing import Any

import numpy as np

from heads.specs import SPECS
from pipelines.adapters.pool import run_tasks
from pipelines.base.errors import DataError
from pipelines.base.storage import Location
from pipelines.data.compatibility import fit_to_data
from pipelines.data.discovery import Data, discover
from pipelines.data.part import pack
from pipelines.data.read_options import ReadOptions, known_columns
from pipelines.data.reader import Reader, column_names
from pipelines.data.repeats import count_repeats
from pipelines.data.specs import make_spec
from pipelines.stages.session import Session
from pipelines.workers.inspector import Inspector, Tally

TASK_BYTES = 128 << 20
SHAPES_SHOWN = 100


def inspect(
    session: Session, root: Location, head: str | None, head_options: dict[str, Any], options: ReadOptions
) -> dict[str, Any]:
    data = discover([root])
    spec, backbone = fit_to_data(make_spec(head or _guess_head(data, options), head_options), data, options)
    tally = Tally()
    for partial in run_tasks(
        session.cluster, Inspector(Reader(spec, options)), pack(data.parts, TASK_BYTES), "Inspecting"
    ):
        tally.add(partial)
    rows = tally.shapes.total()
    return {
        "head": spec.kind,
        "cache": all(part.cached for part in data.parts),
        "backbone": backbone,
        **{name: getattr(spec, name) for name in spec.cache_options},
        "files": len({part.file for part in data.parts}),
        "files_passed_over": data.names_passed_over(),
        "bytes": sum(part.size for part in data.parts),
        "rows": rows,
        "features": [
            {"dtype": dtype, "shape": list(shape), "rows": count}
            for (dtype, shape), count in tally.shapes.most_common(SHAPES_SHOWN)
        ],
        "columns": tally.columns,
        "labels": dict(tally.labels.most_common(100)),
        "rows_unlabelled": rows - tally.labels.total(),
        "rows_repeated": count_repeats(np.concatenate(tally.keys)),
        "rows_rejected": tally.problems.total(),
        "problems": dict(tally.problems.most_common()),
    }


def _guess_head(data: Data, options: ReadOptions) -> str:
    if data.layouts:
        return next(iter(data.layouts.values())).head
    first = next((part for part in data.parts if column_names(part)), None)
    if first is None:
        raise DataError(f"The input {data} is empty: it has no rows.", "Check the job that wrote it.")
    names = column_names(first)
    for head, spec in SPECS.items():
        if {spec.id_column, *spec.feature_columns} & set(options.our_names(names, known_columns(spec), first.file)):
            return head
    raise DataError(
        f"Can't tell which head {first.file} is for: it has {', '.join(names)}.",
        "Give --head, and --column ours=theirs.",
    )
