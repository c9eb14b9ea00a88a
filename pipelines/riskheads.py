"""Train small risk heads on cached backbone features, and score with them every night.

One function for each command; `load` for frames in memory; `CacheWriter` for backbone jobs. See docs/python.md.
"""

# This file is installed as the package `riskheads`.

from typing import TYPE_CHECKING

import pipelines
from pipelines.api import (
    demo,
    evaluate,
    export,
    forget,
    import_features,
    inspect,
    load,
    models,
    monitor,
    nightly,
    promote,
    register,
    review,
    rollback,
    score,
    train,
)
from pipelines.base.errors import DataError, PromotionRefused, RiskheadsError, UsageError
from pipelines.cli.submit import submit

if TYPE_CHECKING:
    from pipelines import CacheWriter

__all__ = [
    "CacheWriter",
    "DataError",
    "PromotionRefused",
    "RiskheadsError",
    "UsageError",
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
    "submit",
    "train",
]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> object:
    if name == "CacheWriter":  # on demand, since it imports torch
        return pipelines.CacheWriter
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
