"""Each command's result, for a person."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from pipelines.base.text import figure, interval
from pipelines.cli.terminal import Result


def _table(out: Console, headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(*headers, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*map(figure, row))
    out.print(table, soft_wrap=False)


def _lines(out: Console, values: Result) -> None:
    width = max(map(len, values))
    for key, value in values.items():
        if value is not None:
            out.print(f"{key.replace('_', ' '):<{width}}  {figure(value)}")


def _drift(drift: Result) -> str:
    return str(drift["status"]) + (f" ({', '.join(drift['drifted'])})" if drift["drifted"] else "")


def facts(out: Console, result: Result) -> None:
    drift = _drift(result["drift"]) if "drift" in result else None
    _lines(out, result | {"drift": drift} | ({} if result.get("rows_rejected") else {"rejected": None}))


def inspection(out: Console, result: Result) -> None:
    features = "; ".join(f"{kind['dtype']} {kind['shape']} in {kind['rows']:,} rows" for kind in result["features"])
    problems = "; ".join(f"{count:,} x {reason}" for reason, count in result["problems"].items())
    _lines(out, result | {"features": features, "columns": list(result["columns"]), "problems": problems or "none"})


def verdict(out: Console, result: Result) -> None:
    out.print(result["verdict"])


def evaluation(out: Console, result: Result) -> None:
    defined = [metric for metric in result["details"].values() if metric["value"] is not None]
    rows = ([metric["title"], metric["value"], interval(metric), metric["baseline"]] for metric in defined)
    _table(out, [f"{result['model_name']}/{result['model_version']}", "value", "95% interval", "baseline"], rows)
    for metric in result["details"].values():
        if metric["value"] is None:
            out.print(f"{metric['title']} is undefined: {metric['undefined']}")
    if confusion := result["confusion"]:
        out.print()
        _table(
            out, ["true class \\ band", *confusion], ([name, *counts.values()] for name, counts in confusion.items())
        )
    if slices := result["slices"]:
        names = list(result["metrics"])[:2]
        out.print()
        _table(
            out,
            [result["by"], "rows", *names],
            ([label, part["rows"], *(part["metrics"][name] for name in names)] for label, part in slices.items()),
        )
    out.print()
    facts(out, {key: value for key, value in result.items() if key.startswith("rows_") or key in ("drift", "report")})


def models(out: Console, result: Result) -> None:
    if not result["models"]:
        out.print("No models in this workspace yet. Make one with `riskheads train` or `riskheads register`.")
    for model in result["models"]:
        rows = (
            [
                f"{model['name']}/{v['version']}",
                v["aliases"],
                v.get("head"),
                v.get("backbone"),
                v.get("val_loss"),
                *(v.get("metrics", {}).get(name) for name in ("auroc", "average_precision")),
            ]
            for v in model["versions"]
        )
        _table(out, ["version", "aliases", "head", "backbone", "val loss", "auroc", "average precision"], rows)
        for move in model["promotions"]:
            evidence = move["evidence"]
            why = "forced" if evidence.get("forced") else ""
            if "metric" in evidence:
                figures = f"{figure(evidence['challenger'])} against {figure(evidence['incumbent'])}"
                why = f"{evidence['metric']} {figures}, {evidence['confidence']:.0%} confident"
            out.print(f"{move['time']}  {move['kind']} {figure(move['from'])} -> {move['to']}  {why}".rstrip())
        if not model["automatic_promotion"]:
            out.print("Nightly promotion is off until a version is promoted by hand.")
        out.print()


def night(out: Console, result: Result) -> None:
    def row(entry: Result) -> list[Any]:
        if not (scored := entry.get("score")):
            return [entry["name"], "FAILED" if entry["errors"] else "ready", *[None] * 4]
        counts = (scored[f"rows_{kind}"] for kind in ("scored", "reused", "rejected"))
        outcome = "published" if scored["published"] else "overtaken"
        return [f"{entry['name']}/{scored['model_version']}", outcome, *counts, _drift(scored["drift"])]

    _table(out, [result["date"], "", "scored", "reused", "rejected", "drift"], map(row, result["models"]))
    for entry in result["models"]:
        if "retrain" in entry:
            out.print(f"{entry['name']}: {entry['retrain']['verdict']}")
    if "summary" in result:
        out.print(f"summary  {result['summary']}")


def demo(out: Console, result: Result) -> None:
    entries = result["models"]
    out.print()
    rows = ([f"{e['model_name']}/{e['model_version']}", e["rows"], e["auroc"], e["average_precision"]] for e in entries)
    _table(out, ["model", "new rows scored", "AUROC", "average precision"], rows)
    out.print()
    places = {f"{entry['model_name']} {kind}": entry[kind] for kind in ("scores", "report") for entry in entries}
    _lines(out, {"workspace": result["workspace"], "nightly config": result["nightly_config"]} | places)
