"""`register`: adopt a user's state dict as a model version."""

from dataclasses import replace
from typing import Any

from pydantic_core import to_jsonable_python

from heads.checksums import checksum
from heads.model import Model
from pipelines.adoption.adopting import adopt
from pipelines.adoption.worker import SeenCollector
from pipelines.base.digest import digest
from pipelines.base.errors import DataError
from pipelines.base.progress import note
from pipelines.features.compatibility import fit_to_data
from pipelines.features.discovery import discover
from pipelines.features.read_options import ReadOptions, checked_backbone
from pipelines.features.reader import Reader
from pipelines.features.specs import column_errors
from pipelines.keys.seen import SeenRows
from pipelines.registry.bundle import Bundle
from pipelines.registry.model_ref import CHALLENGER, checked_name
from pipelines.runtime.pool import run_tasks
from pipelines.session import Session
from pipelines.storage.location import Location
from pipelines.storage.shard import pack

TASK_BYTES = 128 << 20


def register(
    session: Session,
    head: str,
    file: Location,
    name: str,
    backbone: str | None,
    options: dict[str, Any],
    trained_on: Location | None = None,
    read: ReadOptions | None = None,
) -> dict[str, Any]:
    checked_name(name)
    model, seen = adopt(head, file, checked_backbone(backbone), options), SeenRows.joined([])
    if trained_on:
        model, seen = _having_seen(session, model, trained_on, replace(read or ReadOptions(), backbone=backbone))
    assumed = [f"head.{key}={value}" for key, value in model.spec.task.assumed().items()]
    for assumption in assumed:
        note(f"Assumed {assumption}, which weights don't reveal; change it with --set.")
    if not model.backbone and (inherited := session.registry.champions_backbone(name)):
        note(f"Assumed the backbone {inherited}, as the champion has; change it with --backbone.")
        model, assumed = replace(model, backbone=inherited), [*assumed, f"backbone={inherited}"]
    identity = digest(head, model.spec.settings(), model.backbone, model.weights_checksum(), checksum(seen.hashes.data))
    if version := session.registry.find(name, identity):
        note(f"{version} already has these weights and options.")
    else:
        with session.tracker.run("register", name) as run:
            run.log_params(
                {"head": head, "weights": file, "trained_on": trained_on}
                | {f"head.{key}": value for key, value in model.spec.settings().items()}
            )
            version = session.registry.add(name, Bundle(model), seen, run, identity, {"adopted_from": file.name})
    session.registry.point(CHALLENGER, version)
    return {
        **version.names(),
        "run_id": version.run_id,
        "options": {
            key: to_jsonable_python(value) for key, value in model.spec.settings().items() if value is not None
        },
        "assumed": assumed,
    }


def _having_seen(session: Session, model: Model, root: Location, read: ReadOptions) -> tuple[Model, SeenRows]:
    data = discover([root])
    spec, backbone = fit_to_data(model.spec, data, read)
    tasks = pack(data.shards, TASK_BYTES)
    sightings = run_tasks(session.cluster, SeenCollector(Reader(spec, read, ())), tasks, f"Reading {root.name}")
    if not (hashes := [some for summary_of_task in sightings for some in summary_of_task.hashes]):
        raise DataError(f"The input {data} is empty: it has no rows.", "Check the path.")
    with column_errors(data):
        spec = spec.updated(
            **spec.inputs.fit([summary for summary_of_task in sightings for summary in summary_of_task.summaries])
        )
    return Model(spec, model.weights, backbone), SeenRows.joined(hashes)
