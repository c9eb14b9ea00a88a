"""`evaluate`: figures and a report, on labelled rows that the model has not seen."""

import numpy as np

from heads.metrics.bootstrap import Assessment
from heads.rows import Array
from heads.rows.sequences import value_counts
from heads.spec import BAND, HeadSpec
from pipelines.base.errors import UsageError
from pipelines.base.progress import warn
from pipelines.drift import reference as drift
from pipelines.evaluation.held_out import EvaluateRequest, HeldOut, score_held_out
from pipelines.evaluation.report import evaluation_page
from pipelines.evaluation.results import EvaluateResult, MetricDetail, Slice
from pipelines.features.discovery import discover
from pipelines.registry.records import Version
from pipelines.session import Session

MAX_SLICES = 50


def evaluate(session: Session, version: Version, request: EvaluateRequest) -> EvaluateResult:
    data, bundle = discover([request.data]), session.registry.download(version)
    spec, seen = bundle.model.spec, session.registry.seen_rows(version)
    if not seen:
        warn(f"{version} has no record of its training rows, so none is left out; see `register --trained-on`")
    with session.tracker.run("evaluate", str(version)) as run:
        run.log_params(version.as_params() | request.metrics.model_dump())
        run.log_data("evaluation", str(data), data.digest)
        held_out = score_held_out(session, version, data, request, spec, [seen])
        assessment = held_out.assess(spec, request.metrics)
        whole = _figures(assessment, held_out.groups)
        file = session.workspace.report(version.name, run.id)
        result = EvaluateResult(
            model_name=version.name,
            model_version=version.number,
            run_id=run.id,
            data=str(data),
            **held_out.counts.to_dict(),
            seen_rows_known=bool(seen),
            groups=whole.groups,
            metrics=whole.metrics,
            details=whole.details,
            confusion=assessment.confusion,
            bands=value_counts(held_out.scores[BAND]),
            by=request.by,
            slices=_slices(held_out, spec, request),
            drift=drift.compare(bundle.reference, held_out.scores, held_out.groups),
            report=str(file),
        )
        page = evaluation_page(result, assessment.charts, bundle)
        file.write(page.encode())
        run.log_text("report.html", page)
        run.log_metrics(result.metrics | held_out.counts.to_dict())
        session.registry.record_metrics(version, result.metrics)
    return result


def _figures(assessment: Assessment, groups: Array) -> Slice:
    count = len(np.unique(groups))
    details = {name: MetricDetail.model_validate(metric.summary(count)) for name, metric in assessment.metrics.items()}
    metrics = {name: detail.value for name, detail in details.items()}
    return Slice(rows=len(groups), groups=count, metrics=metrics, details=details)


def _slices(held_out: HeldOut, spec: HeadSpec, request: EvaluateRequest) -> dict[str, Slice]:
    if held_out.slices is None:
        return {}
    encoded = held_out.slices.dictionary_encode()
    names, codes = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    if len(names) > MAX_SLICES:
        raise UsageError(
            f"{request.by} has {len(names):,} values; --by takes up to {MAX_SLICES}.", "Slice by a coarser column."
        )
    slices = {}
    for name in sorted(names):
        rows = np.flatnonzero(codes == names.index(name))
        slices[name] = _figures(held_out.assess(spec, request.metrics, rows), held_out.groups[rows])
    return slices
