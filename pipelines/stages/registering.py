"""`register`: adopt a user's state dict as a model version."""

from dataclasses import replace
from typing import Any

from heads.checksums import checksum
from heads.model import Model
from pipelines.adapters.pool import run_tasks
from pipelines.base.errors import DataError
from pipelines.base.model_ref import CHALLENGER, checked_name
from pipelines.base.progress import note
from pipelines.base.storage import Location, digest
from pipelines.data.bundle import Bundle
from pipelines.data.compatibility import fit_to_data
from pipelines.data.discovery import discover
from pipelines.data.part import pack
from pipelines.data.read_options import ReadOptions, checked_backbone
from pipelines.data.reader import Reader
from pipelines.data.seen import SeenRows
from pipelines.data.specs import blaming
from pipelines.stages.adopting import adopt
from pipelines.stages.session import Session
from pipelines.workers.seen_collector import SeenCollector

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
    assumed = model.spec.assumptions()
    for assumption in assumed:
        note(f"Assumed {assumption}, which weights don't reveal; change it with --set.")
    if not model.backbone and (inherited := session.registry.champions_backbone(name)):
        note(f"Assumed the backbone {inherited}, as the champion has; change it with --backbone.")
        model, assumed = replace(model, backbone=inherited), [*assumed, f"backbone={inherited}"]
    identity = digest(
        head, model.spec.model_dump(), model.backbone, model.weights_checksum(), checksum(seen.hashes.data)
    )
    if version := session.registry.find(name, identity):
        note(f"{version} already has these weights and options.")
    else:
        with session.tracker.run("register", name) as run:
            run.log_params(
                {"head": head, "weights": file, "trained_on": trained_on}
                | {f"head.{key}": value for key, value in model.spec.model_dump().items()}
            )
            version = session.registry.add(name, Bundle(model), seen, run, identity, {"adopted_from": file.name})
    session.registry.point(CHALLENGER, version)
    return {
        **version.names(),
        "run_id": version.run_id,
        "options": model.spec.model_dump(mode="json", exclude_none=True),
        "assumed": assumed,
    }


def _having_seen(session: Session, model: Model, root: Location, read: ReadOptions) -> tuple[Model, SeenRows]:
    data = discover([root])
    spec, backbone = fit_to_data(model.spec, data, read)
    tasks = pack(data.parts, TASK_BYTES)
    sightings = run_tasks(session.cluster, SeenCollector(Reader(spec, read, ())), tasks, f"Reading {root.name}")
    if not (hashes := [some for sighting in sightings for some in sighting.hashes]):
        raise DataError(f"The input {data} is empty: it has no rows.", "Check the path.")
    with blaming(data):
        spec = spec.having_seen([summary for sighting in sightings for summary in sighting.summaries])
    return Model(spec, model.weights, backbone), SeenRows.joined(hashes)
