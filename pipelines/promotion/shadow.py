"""The evidence from shadow scores: a challenger against the published version, on later nights' labelled rows."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from heads.metrics.bootstrap import MIN_GROUPS, MetricOptions
from heads.rows import Array
from heads.rows.targets import Targets
from heads.spec import HeadSpec
from pipelines.evaluation.held_out import Judged
from pipelines.evaluation.published import Published, read_scores
from pipelines.keys.repeats import count_distinct, key_hashes
from pipelines.promotion import gate, sequential
from pipelines.promotion.results import ShadowResult
from pipelines.registry.model_ref import ModelRef
from pipelines.registry.records import Evidence, Version
from pipelines.scoring import output
from pipelines.scoring.nights import PublishedNight
from pipelines.storage.shard import fingerprint
from pipelines.storage.workspace import Workspace

TRIAL_NIGHTS = 28  # later ones add no evidence, so that memory is bounded
# Of a night's unseen rows. Fraud is often labelled first, and on those rows alone whoever scores higher would win.
NEARLY_ALL = 0.95


@dataclass(frozen=True)
class _Pairs:
    """Labelled rows that both have scored and neither has seen."""

    ours: pa.Table
    theirs: pa.Table
    targets: Targets
    groups: Array
    keys: Array
    rows_seen: int


def shadowed_nights(
    workspace: Workspace, published: list[PublishedNight], beside: Version
) -> dict[int, list[PublishedNight]]:
    """For each version that scored in the shadow of that one."""
    nights = defaultdict(list)
    for night in published:
        if night.provenance.is_by(beside):
            for number in night.folder(workspace).shadows():
                nights[number].append(night)
    nights.pop(beside.number, None)
    return dict(sorted(nights.items()))


def standings(published: Published, beside: Version, confidence: float) -> list[ShadowResult]:
    by_version = shadowed_nights(published.session.workspace, published.nights, beside)
    present = [one.number for one in published.session.registry.versions(beside.name) if one.number in by_version]
    return [standing(published, number, beside, by_version[number], confidence) for number in present]


def standing(
    published: Published,
    number: int,
    beside: Version,
    nights: list[PublishedNight],
    confidence: float,
    metric: str | None = None,
) -> ShadowResult:
    labelled = [night for night in nights[:TRIAL_NIGHTS] if published.labels_digest(night)]
    files = [night.folder(published.session.workspace).shadow(number) for night in labelled]
    inputs = [(night.fingerprint, published.labels_digest(night)) for night in labelled]
    inputs += [(str(file), fingerprint(file, file.info())) for file in files]
    compare = partial(_compare, published, number, beside, labelled, metric)
    evidence = published.remembered(nights[0], f"shadow {number} {metric}", Evidence, inputs, compare)
    evidence = evidence.updated(confidence_needed=sequential.halved(confidence))
    shortfall = gate.shortfall(evidence)
    is_worse = evidence.groups >= MIN_GROUPS and 1 - evidence.confidence >= evidence.confidence_needed
    return ShadowResult(
        model_name=beside.name,
        model_version=number,
        nights=len(nights),
        last_night=nights[-1].date.isoformat(),
        status="better" if not shortfall else "worse" if is_worse else "not proven",
        shortfall=shortfall,
        evidence=evidence,
    )


def _compare(
    published: Published, number: int, beside: Version, nights: list[PublishedNight], metric: str | None
) -> Evidence:
    registry, spec = published.session.registry, published.spec
    if not nights:
        return Evidence(against=str(beside))
    challenger = registry.resolve(ModelRef(beside.name, number))
    its_future = [night for night in nights if night.date.isoformat() >= (challenger.summary.latest_row or "")]
    by_night = [pairs for night in its_future if (pairs := _pairs(published, night, challenger, beside))]
    if not by_night:
        return Evidence(against=str(beside))
    _, firsts = np.unique(np.concatenate([pairs.keys for pairs in by_night]), return_index=True)
    rows = np.sort(firsts)  # a growing cache publishes a row every night, and it counts once
    targets = Targets.joined([pairs.targets for pairs in by_night]).take(rows)
    groups = np.concatenate([pairs.groups for pairs in by_night])[rows]
    ours = Judged.of(spec, _joined([pairs.ours for pairs in by_night]).take(rows), targets, groups)
    theirs = Judged.of(spec, _joined([pairs.theirs for pairs in by_night]).take(rows), targets, groups)
    compared = gate.Comparison.of(spec, ours, theirs, MetricOptions(), metric)
    nights_worth = len(rows) / max(count_distinct(pairs.keys) for pairs in by_night)
    rarer_groups = ours.rarer_groups(spec)
    return compared.evidence.updated(
        against=str(beside),
        confidence=sequential.sureness(compared.gains, nights_worth, rarer_groups),
        rows=len(rows),
        rows_seen=sum(pairs.rows_seen for pairs in by_night),
        without_seen_rows=[str(one) for one in (challenger, beside) if not registry.seen_rows_if_any(one).is_known],
        groups=rarer_groups,
        shadow_nights=len(by_night),
    )


def _joined(tables: list[pa.Table]) -> pa.Table:
    shared = [name for name in tables[0].column_names if all(name in table.column_names for table in tables)]
    return pa.concat_tables((table.select(shared) for table in tables), promote_options="permissive")


def _pairs(published: Published, night: PublishedNight, challenger: Version, beside: Version) -> _Pairs | None:
    file, opened = night.folder(published.session.workspace).shadow(challenger.number), published.opened(night)
    made_from = output.published_by(file)
    if not (labelled := opened.labelled) or not made_from or made_from.data != night.provenance.data:
        return None
    spec, ours = opened.spec, read_scores(opened.spec, file)
    theirs = opened.scores.take(labelled.positions)
    our_row = _rows_like(key_hashes(spec, opened.scores), key_hashes(spec, ours))[labelled.positions]
    is_seen = opened.seen_by(challenger) | opened.seen_by(beside)
    rows = np.flatnonzero((our_row >= 0) & ~is_seen[labelled.positions])
    if not len(rows) or (~is_seen[labelled.positions]).sum() < NEARLY_ALL * (~is_seen).sum():
        return None
    return _Pairs(
        ours=_outputs(spec, ours.take(our_row[rows])),
        theirs=_outputs(spec, theirs.take(rows)),
        targets=labelled.targets.take(rows),
        groups=labelled.groups[rows],
        keys=labelled.by_key(partial(key_hashes, spec))[rows],
        rows_seen=int(is_seen.sum()),
    )


def _rows_like(wanted: Array, keys: Array) -> Array:
    """For each wanted key, the first row that has it, or -1."""
    if not len(keys):
        return np.full(len(wanted), -1)
    distinct, firsts = np.unique(keys, return_index=True)
    nearest = distinct.searchsorted(wanted).clip(max=len(distinct) - 1)
    return np.where(distinct[nearest] == wanted, firsts[nearest], -1)


def _outputs(spec: HeadSpec, scores: pa.Table) -> pa.Table:
    """Keys and kept columns may change their types from night to night."""
    ours = (spec.bands.score_column, *spec.bands.probability_columns(), *spec.metrics.reads)
    return scores.select([name for name in scores.column_names if name in ours])
