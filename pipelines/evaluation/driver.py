"""`evaluate`: figures and a report, on labelled rows that the model has not seen."""

from heads.metrics.bootstrap import Assessment
from heads.rows.sequences import value_counts
from heads.spec import BAND, HeadSpec
from pipelines.base.progress import warn
from pipelines.drift import reference as drift
from pipelines.evaluation.held_out import EvaluateRequest, Judged, score_held_out
from pipelines.evaluation.report import evaluation_page
from pipelines.evaluation.results import EvaluateResult, MetricDetail, Slice
from pipelines.features.discovery import discover
from pipelines.keys.repeats import count_distinct
from pipelines.quality import baselines
from pipelines.quality.bands import band_quality, is_flagged, lift_by_budget, share_of
from pipelines.registry.records import Version
from pipelines.session import Session


def evaluate(session: Session, version: Version, request: EvaluateRequest) -> EvaluateResult:
    data, bundle = discover([request.data]), session.registry.download(version)
    spec, seen = bundle.model.spec, session.registry.seen_rows(version)
    if not seen:
        warn(f"{version} has no record of its training rows, so none is left out; see `register --trained-on`")
    elif seen.is_partial:
        warn(f"{version} started from weights with no record of their training rows, so those are not left out")
    with session.tracker.run("evaluate", str(version)) as run:
        run.log_params(version.as_params() | request.metrics.model_dump())
        run.log_data("evaluation", str(data), data.digest)
        held_out = score_held_out(session, version, data, request, spec, [seen])
        assessment = held_out.assess(spec, request.metrics)
        whole = figures(spec, held_out, assessment)
        file = session.workspace.report(version.name, run.id)
        result = EvaluateResult(
            model_name=version.name,
            model_version=version.number,
            run_id=run.id,
            data=str(data),
            **held_out.counts.to_dict(),
            seen_rows_known=seen.is_known,
            groups=whole.groups,
            metrics=whole.metrics,
            details=whole.details,
            confusion=assessment.confusion,
            bands=value_counts(held_out.scores[BAND]),
            band_quality=band_quality(spec, held_out.scores, held_out.targets),
            lift=lift_by_budget(
                held_out.scores[spec.bands.score_column].to_numpy(), spec.labels.is_positive(held_out.targets)
            ),
            baselines=baselines.compare(
                spec, held_out.scores, held_out.linear_logits, held_out.targets, held_out.groups
            ),
            by=request.by,
            slices={
                name: _of_a_slice(spec, held_out.take(rows), request) for name, rows in (held_out.slices or {}).items()
            },
            drift=drift.compare(spec, bundle.reference, held_out.every_score, held_out.every_group),
            report=str(file),
        )
        page = evaluation_page(result, assessment.charts(), bundle)
        file.write(page.encode())
        run.log_text("report.html", page)
        run.log_metrics(result.metrics | held_out.counts.to_dict())
        session.registry.record_metrics(version, result.metrics)
    return result


def _of_a_slice(spec: HeadSpec, rows: Judged, request: EvaluateRequest) -> Slice:
    return figures(spec, rows, rows.assess(spec, request.metrics))


def figures(spec: HeadSpec, rows: Judged, assessment: Assessment) -> Slice:
    groups, positive = rows.groups, spec.labels.is_positive(rows.targets)
    flagged, rarer_groups = is_flagged(spec, rows.scores), rows.rarer_groups(spec)
    details = {
        name: MetricDetail.model_validate(metric.summary(rarer_groups)) for name, metric in assessment.metrics.items()
    }
    return Slice(
        rows=len(groups),
        groups=count_distinct(groups),
        positives=int(positive.sum()),
        flag_rate=float(flagged.mean()),
        false_positive_rate=share_of(flagged[~positive]),
        metrics={name: detail.value for name, detail in details.items()},
        details=details,
    )
