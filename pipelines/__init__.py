"""Import, train, evaluate, promote and score. The public names are those of `riskheads`."""

# This runs before a command can handle Ctrl-C, so it imports nothing, not even `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from pipelines.base.errors import DataError, RiskheadsError, UsageError
    from pipelines.features.cache.writer import CacheWriter

__all__ = ["CacheWriter", "DataError", "RiskheadsError", "UsageError"]


def __getattr__(name: str) -> object:
    if name == "CacheWriter":
        from pipelines.features.cache.writer import CacheWriter

        return CacheWriter
    if name in __all__:
        from pipelines.base import errors

        return getattr(errors, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
