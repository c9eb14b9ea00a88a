"""The gate: whether a challenger may take the champion's place, and whether it is better."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np

from heads.metrics.bootstrap import MIN_GROUPS, MetricOptions
from heads.rows import Array
from heads.spec import HeadSpec
from pipelines.base.errors import DataError, UsageError
from pipelines.evaluation.held_out import EvaluateRequest, Judged, score_held_out
from pipelines.features.discovery import discover
from pipelines.keys.repeats import count_distinct
from pipelines.promotion.band_gate import band_shortfall, compare_bands
from pipelines.registry.bundle import Bundle
from pipelines.registry.records import Evidence, Version
from pipelines.session import Session

SMALLEST_GAIN = 1e-9


def require_metric(name: str, known: Collection[str]) -> None:
    if name not in known:
        raise UsageError(f"There is no metric {name}.", f"Choose from: {', '.join(known)}.")


def mismatch(new: Bundle, old: Bundle, forced: bool) -> str | None:
    """Whoever reads the champion's scores relies on its inputs and classes, so force doesn't change them."""
    ours, theirs = new.model.spec, old.model.spec
    if ours.kind != theirs.kind:
        return f"it is a {ours.kind} head and the champion a {theirs.kind} head; give it another name"
    expected = theirs.options.interface()
    for name, value in ours.options.interface().items():
        if value != expected[name]:
            return f"its {name} is {value} and the champion's {expected[name]}; give it another name"
    if not forced and theirs.windowing:
        length = theirs.windowing.length
        if not ours.windowing:
            return (
                f"the champion cuts videos into windows and it does not; give it head.window={length}, or use --force"
            )
        if ours.windowing.length != length:
            return f"its windows are {ours.windowing.length} frames and the champion's {length}; use --force"
    both_tagged = new.model.backbone and old.model.backbone
    if not forced and both_tagged and new.model.backbone != old.model.backbone:
        return f"no data can compare its backbone, {new.model.backbone}, with {old.model.backbone}; use --force"
    return None


@dataclass(frozen=True)
class Comparison:
    """Of two models on the same rows, by a paired bootstrap."""

    gains: Array  # in the sample, and then in each resample
    evidence: Evidence

    @classmethod
    def of(
        cls, spec: HeadSpec, ours: Judged, theirs: Judged | None, options: MetricOptions, metric: str | None
    ) -> Self:
        """Without `theirs`, against the trivial baseline."""
        our_metrics, metric = ours.assess(spec, options).metrics, metric or spec.metrics.gate
        require_metric(metric, our_metrics)
        own = our_metrics[metric]
        rivals = theirs.assess(spec, options).metrics[metric].draws if theirs else own.baseline_draws
        gains = own.draws - rivals if own.higher_is_better else rivals - own.draws
        wins = gains > SMALLEST_GAIN  # a tie is no gain, and neither is a resample in which the metric is undefined
        ranking = our_metrics.get("auroc")
        if not theirs and ranking and not ranking.undefined:
            wins &= ranking.draws > ranking.baseline_draws  # on few rows, noise beats average precision's baseline
        evidence = Evidence(
            metric=metric,
            challenger=_number(own.draws[0]),
            incumbent=_number(rivals[0]),
            confidence=float(wins[1:].mean()),
            undefined=own.undefined,
            groups=count_distinct(ours.groups),
            bands=compare_bands(spec, ours, theirs),
        )
        return cls(np.where(np.abs(gains) <= SMALLEST_GAIN, 0, gains), evidence)


def compare(
    session: Session, challenger: Version, champion: Version | None, on: EvaluateRequest, metric: str | None
) -> Evidence:
    """On the rows that neither has seen. A first champion has to beat the trivial baseline."""
    data, spec = discover([on.data]), session.registry.download(challenger).model.spec
    seen = {version: session.registry.seen_rows(version) for version in (challenger, champion) if version}
    ours = score_held_out(session, challenger, data, on, spec, list(seen.values()))
    theirs = score_held_out(session, champion, data, on, spec, list(seen.values())) if champion else None
    if theirs and not np.array_equal(ours.groups, theirs.groups):
        raise DataError(f"The two models reject different rows of {data}.", "Remove the rows that either rejects.")
    return Comparison.of(spec, ours, theirs, on.metrics, metric).evidence.updated(
        against=str(champion) if champion else "the trivial baseline",
        rows=ours.counts.rows_evaluated,
        rows_seen=ours.counts.rows_seen,
        without_seen_rows=[str(version) for version, rows in seen.items() if not rows.is_known],
        data=str(data)[:1000],
    )


def _number(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


def shortfall(evidence: Evidence) -> str | None:
    if not evidence.rows:
        return "none of its nights in the shadow has labels for nearly all the rows that are new to both models"
    if evidence.undefined:
        return f"{evidence.metric} is undefined on this data: {evidence.undefined}"
    if evidence.groups < MIN_GROUPS:
        counted = "videos or customers of the rarer class" if evidence.shadow_nights else "videos or customers"
        return f"the data has {evidence.groups} unseen {counted}, and a comparison needs {MIN_GROUPS}"
    if evidence.confidence < evidence.confidence_needed:
        return f"it is not better than {evidence.against} with {100 * evidence.confidence_needed:.4g}% confidence"
    return band_shortfall(evidence.bands, evidence.confidence_needed) if evidence.bands else None


def standing(evidence: Evidence) -> str:
    if evidence.challenger is None or evidence.incumbent is None:
        return ""
    rows = "unseen rows"
    if unrecorded := evidence.without_seen_rows:
        rows = f"rows (what {' and '.join(unrecorded)} had seen is not recorded)"
    sureness = f"; better in {evidence.confidence:.1%} of resamples"
    if nights := evidence.shadow_nights:
        sureness = f" of {nights} night{'s' * (nights > 1)} in the shadow; {evidence.confidence:.1%} sure to be better"
    figures = f"{evidence.metric}: {evidence.challenger:.4f} against {evidence.incumbent:.4f}"
    return f"{figures} for {evidence.against}, on {evidence.rows:,} {rows}{sureness}."
