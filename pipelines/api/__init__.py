"""One function for each command. Each imports its folder only when it is called, so that `--help` is instant."""

from pipelines.api.afterwards import monitor, review
from pipelines.api.exports import export
from pipelines.api.features import forget, import_features, inspect
from pipelines.api.jobs import demo, nightly
from pipelines.api.scores import load, score
from pipelines.api.versions import evaluate, models, promote, register, rollback, train

__all__ = [
    "demo",
    "evaluate",
    "export",
    "forget",
    "import_features",
    "inspect",
    "load",
    "models",
    "monitor",
    "nightly",
    "promote",
    "register",
    "review",
    "rollback",
    "score",
    "train",
]
