"""What a model keeps of its training: its losses by epoch, and what its rows looked like."""

from pipelines.base.result import Result


class Epoch(Result):
    train_loss: float
    rows_per_second: float
    val_loss: float | None = None


class Distribution(Result):
    """Of a number, as `cumulative` shares at `points`; or of a name, as `shares`."""

    rows: float  # how many independent ones it stands on
    points: list[float] | None = None
    cumulative: list[float] | None = None
    shares: dict[str, float] | None = None


Reference = dict[str, Distribution]  # by measure
