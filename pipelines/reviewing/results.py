"""What `review` gives."""

from pipelines.base.result import ModelResult


class ReviewResult(ModelResult):
    run_id: str
    queue: str
    report: str
    rows_in: int
    rows_rejected: int
    rows: int  # in the queue
    bands: dict[str, int]  # of those
    rows_with_reasons: int
    no_reasons: str | None  # why some have none
    previous: str | None
