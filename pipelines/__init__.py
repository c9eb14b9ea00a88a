"""Import, train, evaluate, promote and score. `CacheWriter` and the errors are the public Python API."""

from typing import TYPE_CHECKING, Any

from pipelines.base.errors import DataError, RiskheadsError, UsageError

if TYPE_CHECKING:
    from pipelines.data.cache_writer import CacheWriter

__all__ = ["CacheWriter", "DataError", "RiskheadsError", "UsageError"]


def __getattr__(name: str) -> Any:
    # On demand, so that `riskheads --help` doesn't wait for torch.
    if name == "CacheWriter":
        from pipelines.data.cache_writer import CacheWriter

        return CacheWriter
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
