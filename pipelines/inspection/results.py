"""What `inspect` gives."""

from pydantic import ConfigDict

from pipelines.base.display import Block, Facts
from pipelines.base.result import Result


class FeatureShape(Result):
    dtype: str
    shape: list[int]
    rows: int


class InspectResult(Result):
    """Also has the head's options that a cache depends on, such as `num_tx_positions`."""

    model_config = ConfigDict(extra="allow")

    head: str
    cache: bool
    backbone: str | None
    files: int
    files_passed_over: list[str] | None
    bytes: int
    rows: int
    features: list[FeatureShape]
    columns: dict[str, str]
    labels: dict[str, int]
    rows_unlabelled: int
    rows_repeated: int
    rows_rejected: int
    problems: dict[str, int]

    def blocks(self) -> list[Block]:
        features = "; ".join(f"{kind.dtype} {kind.shape} in {kind.rows:,} rows" for kind in self.features)
        problems = "; ".join(f"{count:,} x {reason}" for reason, count in self.problems.items())
        shown = {"features": features, "columns": list(self.columns), "problems": problems or "none"}
        return [Facts(self.to_dict() | shown)]
