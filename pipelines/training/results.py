"""What `train` gives."""

from pipelines.base.result import ModelResult
from pipelines.registry.records import VersionSummary


class _OfRun(ModelResult):
    run_id: str | None


class TrainResult(VersionSummary, _OfRun):
    """The version, and its summary."""
