"""`promote`, `rollback` and `models`: `@champion` moves on evidence, and moves back in one command."""

import shlex

from pipelines.base.errors import PromotionRefused, UsageError
from pipelines.base.progress import warn
from pipelines.base.settings import CONFIDENCE
from pipelines.evaluation.held_out import EvaluateRequest
from pipelines.evaluation.published import Published
from pipelines.promotion import gate, shadow
from pipelines.promotion.history import earlier_champions, is_suspended
from pipelines.promotion.results import (
    ListedModel,
    ListedVersion,
    ModelsResult,
    PromoteResult,
    RollbackResult,
    WithdrawnNight,
)
from pipelines.registry.bundle import Bundle
from pipelines.registry.model_ref import CHAMPION, ModelRef
from pipelines.registry.records import PROMOTION, ROLLBACK, Evidence, Version
from pipelines.scoring.nights import NightFolder
from pipelines.session import Session
from pipelines.storage.location import Location

NO_RECORD = (
    "nothing records which rows it was trained on, and on those any model looks good. Register it with "
    "--trained-on DATA, or pass --unseen if you know that it has seen none of these"
)


def promote(
    session: Session,
    challenger: Version,
    on: EvaluateRequest | Published | None,
    confidence: float = CONFIDENCE,
    metric: str | None = None,
    unseen: bool = False,
) -> PromoteResult:
    """With no data to judge `on`, the promotion is forced. `unseen` is the user's word that the model is new to it."""
    registry, forced = session.registry, on is None
    champion = registry.champion(challenger.name)
    previous = champion.number if champion else None
    result = PromoteResult(
        model_name=challenger.name, model_version=challenger.number, previous_version=previous, promoted=False
    )
    if previous == challenger.number:
        return result.updated(verdict=_confirm(session, challenger))
    new = registry.download(challenger)
    old = _incumbent(session, champion, forced) if champion else None
    if metric and new.model.spec.metrics.names:
        gate.require_metric(metric, new.model.spec.metrics.names)

    with session.tracker.run("promote", str(challenger)) as run:
        run.log_params(challenger.as_params() | {"previous_version": previous, "forced": forced})
        refusal = gate.mismatch(new, old, forced) if old else None
        if on and not refusal and not unseen and not registry.seen_rows(challenger).is_known:
            refusal = NO_RECORD
        evidence = Evidence()
        if on and not refusal:
            evidence = _evidence(session, challenger, champion, on, confidence, metric)
            run.log_metrics(evidence.model_dump(include={"challenger", "incumbent", "confidence", "rows"}))
            refusal = gate.shortfall(evidence)
        evidence = evidence.updated(forced=forced, run_id=run.id)
        run.log_tags({"riskheads.promoted": str(not refusal)})
        if not refusal and registry.aliases(challenger.name).get(CHAMPION) != previous:
            refusal = "the champion changed during the comparison"
        if not refusal:
            registry.move_champion(challenger, PROMOTION, evidence)

    result, standing = result.updated(evidence=evidence), gate.standing(evidence)
    if refusal:
        raise PromotionRefused(f"{challenger} was not promoted: {refusal}.", standing, result)
    return result.updated(promoted=True, verdict=f"{challenger} is now the champion. {standing}".strip())


def _evidence(
    session: Session,
    challenger: Version,
    champion: Version | None,
    on: EvaluateRequest | Published,
    confidence: float,
    metric: str | None,
) -> Evidence:
    if isinstance(on, EvaluateRequest):
        return gate.compare(session, challenger, champion, on, metric).updated(confidence_needed=confidence)
    nights = shadow.shadowed_nights(session.workspace, on.nights, champion).get(challenger.number) if champion else None
    if not (champion and nights):
        raise UsageError(
            f"{challenger} has not scored in the champion's shadow on any of these nights.",
            "Add `shadow: true` to the nightly file, and use its workspace.",
        )
    return shadow.standing(on, challenger.number, champion, nights, confidence, metric).evidence


def _confirm(session: Session, champion: Version) -> str:
    if not is_suspended(session.registry.moves(champion.name)):
        return f"{champion} is the champion already."
    session.registry.move_champion(champion, PROMOTION, Evidence(confirmed=True))
    return f"{champion} is the champion already. Nightly promotion is on again."


def _incumbent(session: Session, champion: Version, forced: bool) -> Bundle | None:
    """Force replaces a champion whose files are gone or damaged."""
    if not forced:
        return session.registry.download(champion)
    if not (bundle := session.registry.readable(champion)):
        warn(f"{champion} can't be read, so its inputs and classes were not compared with its successor's")
    return bundle


def rollback(session: Session, name: str, to: ModelRef | None) -> RollbackResult:
    if to and to.name != name:
        raise UsageError(f"{to} is not a version of {name}.", f"Give --to a number, or {name}/NUMBER.")
    registry = session.registry
    current, moves = registry.resolve(ModelRef(name, alias=CHAMPION)), registry.moves(name)
    earlier = earlier_champions(moves, current.number)
    if to is None and not earlier:
        raise UsageError(f"{current} has no earlier champion to go back to.", "Name a version with --to.")
    target = registry.resolve(to or ModelRef(name, earlier[-1]))
    restored = registry.download(target)
    leaving = _incumbent(session, current, forced=True) if to else None
    if leaving and (mismatch := gate.mismatch(restored, leaving, forced=True)):
        raise UsageError(f"Can't roll back to {target}: {mismatch}.")
    if target.number != current.number or not is_suspended(moves):
        registry.move_champion(target, ROLLBACK, Evidence())
    verdict = f"{target} is the champion again. Nightly promotion of {name} is off until you promote a version."
    withdrawn = registry.moves(name)[-1].from_
    if withdrawn == target.number:
        withdrawn = None
    return RollbackResult(
        model_name=name,
        model_version=target.number,
        previous_version=current.number,
        verdict=verdict,
        withdrawn_version=withdrawn,
        nights=_nights_from(session, f"{name}/{withdrawn}"),
    )


def _nights_from(session: Session, model: str) -> list[WithdrawnNight]:
    """By the workspace's records. One whose file has been deleted since needs no replacing."""
    nights = []
    for folder in NightFolder.every(session.workspace):
        record = folder.record()
        if not record or record.model != model:
            continue
        if (file := Location.of(record.scores)).is_local and not file.exists():
            continue
        words = ["riskheads", "nightly", record.config or "CONFIG", "--only", record.model_name, "--date", folder.date]
        command = shlex.join([*words, "--replace", "--workspace", str(session.workspace.root)])
        nights.append(WithdrawnNight(date=folder.date, scores=record.scores, command=command))
    return nights


def list_models(session: Session, name: str | None) -> ModelsResult:
    if name:
        session.registry.require(name)
    names = [name] if name else session.registry.names()
    return ModelsResult(models=[_listed(session, name) for name in names])


def _listed(session: Session, name: str) -> ListedModel:
    aliases, moves, versions = session.registry.aliases(name), session.registry.moves(name), []
    for version in session.registry.versions(name):
        own = sorted(alias for alias, number in aliases.items() if number == version.number)
        summary = version.summary.to_dict()
        versions.append(ListedVersion(version=version.number, aliases=own, run_id=version.run_id, **summary))
    return ListedModel(
        name=name, aliases=aliases, versions=versions, promotions=moves, automatic_promotion=not is_suspended(moves)
    )
