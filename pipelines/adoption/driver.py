"""`register`: adopt a user's state dict as a model version."""

from dataclasses import dataclass, replace

from pydantic_core import to_jsonable_python

from heads.checksums import checksum
from heads.model import Model
from heads.spec import SettingValues
from pipelines.adoption.adopting import adopt
from pipelines.adoption.results import RegisterResult
from pipelines.adoption.worker import SeenCollector
from pipelines.base.digest import digest
from pipelines.base.errors import DataError, UsageError
from pipelines.base.progress import note
from pipelines.features.compatibility import fit_to_data
from pipelines.features.discovery import discover
from pipelines.features.read_options import ReadOptions, checked_backbone
from pipelines.features.reader import Reader
from pipelines.features.specs import column_errors
from pipelines.keys.seen import SeenRows
from pipelines.registry.bundle import Bundle
from pipelines.registry.model_ref import CHALLENGER, checked_name
from pipelines.registry.records import VersionSummary
from pipelines.runtime.pool import run_tasks
from pipelines.session import Session
from pipelines.storage.location import Location
from pipelines.storage.shard import pack

TASK_BYTES = 128 << 20


@dataclass(frozen=True)
class _Adopted:
    model: Model
    seen: SeenRows


def register(
    session: Session,
    head: str,
    file: Location,
    name: str,
    backbone: str | None,
    options: SettingValues,
    trained_on: Location | None = None,
    read: ReadOptions | None = None,
) -> RegisterResult:
    checked_name(name)
    read = replace(read or ReadOptions(), backbone=backbone)
    model = adopt(head, file, checked_backbone(backbone), options)
    spec = read.applied_to(model.spec)
    windows = {} if spec.given().keys() & {"window", "stride"} else _champions_windows(session, name, head)
    adopted = _Adopted(replace(model, spec=spec.updated(**windows)), SeenRows.joined([]))
    if trained_on:
        adopted = _with_seen_rows(session, adopted.model, trained_on, read)
    model, seen, registry = adopted.model, adopted.seen, session.registry
    if setting := model.spec.bands.unfitted():
        raise UsageError(
            f"head.{setting} needs validation rows to fit on, and `register` has none.",
            "Give head.cut_offs; or register without it, and then `train --init` with it.",
        )
    assumed = [f"head.{key}={value}" for key, value in (model.spec.task.assumed() | windows).items()]
    for assumption in assumed:
        note(f"Assumed {assumption}, which weights don't reveal; change it with --set.")
    if not model.backbone and (inherited := registry.champions_backbone(name)):
        note(f"Assumed the backbone {inherited}, as the champion has; change it with --backbone.")
        model = replace(model, backbone=inherited)
        assumed.append(f"backbone={inherited}")
    settings = model.spec.settings()
    identity = digest(head, settings, model.backbone, model.weights_checksum(), checksum(seen.hashes.data))
    if version := registry.find(name, identity):
        note(f"{version} already has these weights and options.")
    else:
        with session.tracker.run("register", name) as run:
            run.log_params({"head": head, "weights": file, "trained_on": trained_on})
            run.log_params({f"head.{key}": value for key, value in settings.items()})
            version = registry.add(name, Bundle(model), seen, run, identity, VersionSummary(adopted_from=file.name))
    registry.point(CHALLENGER, version)
    return RegisterResult(
        model_name=name,
        model_version=version.number,
        run_id=version.run_id,
        options={key: to_jsonable_python(value) for key, value in settings.items() if value is not None},
        assumed=assumed,
    )


def _champions_windows(session: Session, name: str, head: str) -> SettingValues:
    """Without them, the new version would take each of the videos that the champion gets for one clip."""
    champion = session.registry.champions_spec(name, head)
    windowing = champion.windowing if champion else None
    return {"window": windowing.length, "stride": windowing.stride} if windowing else {}


def _with_seen_rows(session: Session, model: Model, root: Location, read: ReadOptions) -> _Adopted:
    data = discover([root])
    spec, backbone = fit_to_data(model.spec, data, read)
    tasks = pack(data.shards, TASK_BYTES)
    by_task = run_tasks(session.cluster, SeenCollector(Reader(spec, read, ())), tasks, f"Reading {root.name}")
    hashes = [some for found in by_task for some in found.hashes]
    if not hashes:
        raise DataError(f"The input {data} is empty: it has no rows.", "Check the path.")
    with column_errors(data):
        limits = spec.inputs.fit([summary for found in by_task for summary in found.summaries])
    return _Adopted(Model(spec.updated(**limits), model.weights, backbone), SeenRows.joined(hashes))
