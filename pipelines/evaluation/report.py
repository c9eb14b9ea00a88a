"""The page of an evaluation."""

import numpy as np

from heads.metrics.bootstrap import Chart
from pipelines.evaluation.results import EvaluateResult
from pipelines.registry.bundle import Bundle
from pipelines.registry.model_history import Epoch
from pipelines.reports.charts import picture
from pipelines.reports.pages import render

HEADLINE_FIGURES = 4


def evaluation_page(result: EvaluateResult, charts: list[Chart], bundle: Bundle) -> str:
    charts = list(charts)
    if bundle.history:
        charts.append(_training_curves(bundle.history))
    names = list(result.details)
    metrics = bundle.model.spec.metrics
    acted_on = [name for name in metrics.acted_on if result.metrics.get(name) is not None]
    by_importance = dict.fromkeys([*names[:2], metrics.gate, *acted_on, *names])
    return render(
        "evaluation/report.html",
        r=result,
        model=bundle.model,
        headline=list(by_importance)[:HEADLINE_FIGURES],
        pictures={chart.title: picture(chart) for chart in charts},
    )


def _training_curves(history: list[Epoch]) -> Chart:
    epochs = np.arange(1, len(history) + 1)
    curves = {"training": (epochs, np.array([epoch.train_loss for epoch in history]))}
    if history[0].val_loss is not None:
        curves["validation"] = (epochs, np.array([epoch.val_loss for epoch in history]))
    return Chart("Training curves", "epoch", "loss", curves)
