"""`promote`, `rollback` and `models`: `@champion` moves on evidence, and moves back in one command."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from heads.metrics.bootstrap import MIN_GROUPS
from pipelines.base.errors import DataError, PromotionRefused, UsageError
from pipelines.base.progress import warn
from pipelines.evaluation.driver import EvaluateRequest, judge
from pipelines.features.discovery import discover
from pipelines.registry.bundle import Bundle
from pipelines.registry.model_ref import CHAMPION, ModelRef
from pipelines.registry.versions import Version
from pipelines.session import Session

CONFIDENCE = 0.95
PROMOTION, ROLLBACK = "promotion", "rollback"


@dataclass(frozen=True)
class _Contender:
    version: Version
    bundle: Bundle


def champion_of(session: Session, name: str) -> Version | None:
    return (
        session.registry.resolve(ModelRef(name, alias=CHAMPION)) if CHAMPION in session.registry.aliases(name) else None
    )


def is_suspended(moves: list[dict[str, Any]]) -> bool:
    return bool(moves) and moves[-1]["kind"] == ROLLBACK


def withdrawn_twin(session: Session, version: Version) -> Version | None:
    """The version with these weights that a rollback withdrew and nobody has promoted since, if there is one."""
    withdrawn: set[int] = set()
    for move in session.registry.moves(version.name):
        if move["kind"] == ROLLBACK:
            withdrawn.add(move["from"])
        withdrawn.discard(move["to"])
    if version.number in withdrawn or not withdrawn:
        return version if withdrawn else None
    weights = session.registry.download(version).model.weights_checksum()
    for other in (one for one in session.registry.versions(version.name) if one.number in withdrawn):
        if (bundle := session.registry.readable(other)) and bundle.model.weights_checksum() == weights:
            return other
    return None


def promote(
    session: Session,
    challenger: Version,
    on: EvaluateRequest | None,
    confidence: float = CONFIDENCE,
    metric: str | None = None,
    unseen: bool = False,
) -> dict[str, Any]:
    """With no data to judge `on`, the promotion is forced. `unseen` is the user's word that the model is new to it."""
    registry, champion = session.registry, champion_of(session, challenger.name)
    result = {**challenger.names(), "previous_version": champion and champion.number}
    if champion and champion.number == challenger.number:
        verdict = f"{challenger} is the champion already."
        if is_suspended(registry.moves(challenger.name)):
            registry.move_champion(challenger, PROMOTION, {"confirmed": True})
            verdict += " Nightly promotion is on again."
        return result | {"promoted": False, "verdict": verdict}
    new = registry.download(challenger)
    old = _incumbent(session, champion, forced=on is None) if champion else None
    if metric and new.model.spec.metrics.names:
        _require_metric(metric, new.model.spec.metrics.names)
    with session.tracker.run("promote", str(challenger)) as run:
        run.log_params(result | {"forced": on is None})
        refusal = _mismatch(new, old, forced=on is None) if old else None
        if on and not (refusal or unseen or registry.seen_rows(challenger)):
            refusal = (
                "nothing records which rows it was trained on, and on those any model looks good. Register it with "
                "--trained-on DATA, or pass --unseen if you know that it has seen none of these"
            )
        evidence: dict[str, Any] = {"forced": on is None, "run_id": run.id}
        if on and not refusal:
            contenders = [_Contender(challenger, new), *([_Contender(champion, old)] if champion and old else [])]
            evidence |= _compare(session, contenders, on, metric)
            evidence["confidence_needed"] = confidence
            run.log_metrics({key: evidence[key] for key in ("challenger", "incumbent", "confidence", "rows")})
            refusal = _shortfall(evidence)
        run.log_tags({"riskheads.promoted": str(not refusal)})
        if not refusal and registry.aliases(challenger.name).get(CHAMPION) != result["previous_version"]:
            refusal = "the champion changed during the comparison"
        if not refusal:
            registry.move_champion(challenger, PROMOTION, evidence)
    result |= {"promoted": not refusal, "evidence": evidence}
    if refusal:
        raise PromotionRefused(f"{challenger} was not promoted: {refusal}.", _standing(evidence), result)
    return result | {"verdict": f"{challenger} is now the champion. {_standing(evidence)}".strip()}


def _incumbent(session: Session, champion: Version, forced: bool) -> Bundle | None:
    """Force replaces a champion whose files are gone or damaged."""
    if not forced:
        return session.registry.download(champion)
    if not (bundle := session.registry.readable(champion)):
        warn(f"{champion} can't be read, so its inputs and classes were not compared with its successor's")
    return bundle


def _require_metric(name: str, known: Collection[str]) -> None:
    if name not in known:
        raise UsageError(f"There is no metric {name}.", f"Choose from: {', '.join(known)}.")


def _mismatch(new: Bundle, old: Bundle, forced: bool) -> str | None:
    """Whoever reads the champion's scores relies on its inputs and classes, so force doesn't change them."""
    ours, theirs = new.model.spec, old.model.spec
    if ours.kind != theirs.kind:
        return f"it is a {ours.kind} head and the champion a {theirs.kind} head; give it another name"
    expected = theirs.options.interface()
    for name, value in ours.options.interface().items():
        if value != expected[name]:
            return f"its {name} is {value} and the champion's {expected[name]}; give it another name"
    if not forced and len({new.model.backbone, old.model.backbone} - {None}) > 1:
        return f"no data can compare its backbone, {new.model.backbone}, with {old.model.backbone}; use --force"
    return None


def _compare(session: Session, contenders: list[_Contender], on: EvaluateRequest, name: str | None) -> dict[str, Any]:
    """The challenger comes first, and then the champion if there is one."""
    data, spec = discover([on.data]), contenders[0].bundle.model.spec
    champion = contenders[1].version if len(contenders) > 1 else None
    seen = [session.registry.seen_rows(one.version) for one in contenders]
    judged = [judge(session, one.version, one.bundle, data, on, spec, seen) for one in contenders]
    if not np.array_equal(judged[0].groups, judged[-1].groups):
        raise DataError(f"The two models reject different rows of {data}.", "Remove the rows that either rejects.")
    assessments = [rows.assess(spec, on.metrics).metrics for rows in judged]
    name = name or spec.metrics.gate
    _require_metric(name, assessments[0])
    ours = assessments[0][name]
    theirs = assessments[1][name].draws if champion else ours.baseline_draws
    # A tie is no gain, and neither is a resample in which the metric is undefined.
    wins = (ours.draws - theirs) * (1 if ours.higher_is_better else -1) > 1e-9
    if not champion and (ranking := assessments[0].get("auroc")) and not ranking.undefined:
        wins &= ranking.draws > ranking.baseline_draws  # on few rows, noise beats average precision's baseline
    return {
        "metric": name,
        "against": str(champion) if champion else "the trivial baseline",
        "challenger": _number(ours.draws[0]),
        "incumbent": _number(theirs[0]),
        "confidence": float(wins[1:].mean()),
        "undefined": ours.undefined,
        "rows": judged[0].counts["rows_evaluated"],
        "rows_seen": judged[0].counts["rows_seen"],
        "without_seen_rows": [str(one.version) for one, rows in zip(contenders, seen, strict=True) if not rows],
        "groups": len(np.unique(judged[0].groups)),
        "data": str(data)[:1000],
    }


def _number(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


def _shortfall(evidence: dict[str, Any]) -> str | None:
    if evidence["undefined"]:
        return f"{evidence['metric']} is undefined on this data: {evidence['undefined']}"
    if evidence["groups"] < MIN_GROUPS:
        return f"the data has {evidence['groups']} unseen videos or customers, and a comparison needs {MIN_GROUPS}"
    if evidence["confidence"] < evidence["confidence_needed"]:
        return f"it is not better than {evidence['against']} with {evidence['confidence_needed']:.0%} confidence"
    return None


def _standing(evidence: dict[str, Any]) -> str:
    if evidence.get("challenger") is None or evidence["incumbent"] is None:
        return ""
    rows = "unseen rows"
    if unrecorded := evidence["without_seen_rows"]:
        rows = f"rows (what {' and '.join(unrecorded)} had seen is not recorded)"
    return (
        f"{evidence['metric']}: {evidence['challenger']:.4f} against {evidence['incumbent']:.4f} "
        f"for {evidence['against']}, "
        f"on {evidence['rows']:,} {rows}; better in {evidence['confidence']:.1%} of resamples."
    )


def rollback(session: Session, name: str, to: ModelRef | None) -> dict[str, Any]:
    if to and to.name != name:
        raise UsageError(f"{to} is not a version of {name}.", f"Give --to a number, or {name}/NUMBER.")
    registry = session.registry
    current = registry.resolve(ModelRef(name, alias=CHAMPION))
    line: list[int] = []  # the champions that a rollback can still reach, oldest first
    for move in registry.moves(name):
        if move["kind"] == ROLLBACK and move["to"] in line:
            del line[len(line) - line[::-1].index(move["to"]) :]
        elif line[-1:] != [move["to"]]:
            line.append(move["to"])
    earlier = line[:-1] if line[-1:] == [current.number] else line
    if to is None and not earlier:
        raise UsageError(f"{current} has no earlier champion to go back to.", "Name a version with --to.")
    target = registry.resolve(to or ModelRef(name, earlier[-1]))
    restored = registry.download(target)
    leaving = _incumbent(session, current, forced=True) if to else None
    if leaving and (mismatch := _mismatch(restored, leaving, forced=True)):
        raise UsageError(f"Can't roll back to {target}: {mismatch}.")
    if target.number != current.number or not is_suspended(registry.moves(name)):
        registry.move_champion(target, ROLLBACK, {})
    verdict = f"{target} is the champion again. Nightly promotion of {name} is off until you promote a version."
    return {**target.names(), "previous_version": current.number, "verdict": verdict}


def list_models(session: Session, name: str | None) -> dict[str, Any]:
    registry = session.registry
    if name:
        registry.require(name)

    def describe(name: str) -> dict[str, Any]:
        aliases, moves = registry.aliases(name), registry.moves(name)
        versions = [
            {
                "version": v.number,
                "aliases": sorted(a for a in aliases if aliases[a] == v.number),
                "run_id": v.run_id,
                **v.summary,
            }
            for v in registry.versions(name)
        ]
        return {
            "name": name,
            "aliases": aliases,
            "versions": versions,
            "promotions": moves,
            "automatic_promotion": not is_suspended(moves),
        }

    return {"models": [describe(name) for name in ([name] if name else registry.names())]}
