"""Figures on bands and baselines, as results have them."""

from collections.abc import Mapping

from pipelines.base.display import Block, Table
from pipelines.base.result import Result


class BandQuality(Result):
    """`precision` and `recall` are of the class that the band should hold."""

    cut_off: float | None
    rows: int
    share: float
    precision: float | None
    recall: float | None


def band_table(bands: Mapping[str, BandQuality]) -> Table:
    rows = [[name, one.cut_off, one.rows, one.share, one.precision, one.recall] for name, one in bands.items()]
    return Table(["band", "cut-off", "rows", "share", "precision", "recall"], rows)


class Lift(Result):
    """What reviewing the highest scores, a share `budget` of the rows, would find."""

    budget: float
    rows: int
    precision: float
    recall: float
    lift: float


class Figures(Result):
    auroc: float | None
    average_precision: float | None
    log_loss: float | None  # of a head that gives every class a probability


class Baselines(Result):
    """Ours beside a linear model and a constant, on the same rows."""

    rows: int
    model: Figures
    linear: Figures | None
    position: Figures | None = None  # how far into its video a clip is
    constant: Figures
    beats_linear: bool | None
    beats_position: bool | None = None
    beats_constant: bool
    verdict: str

    def contenders(self) -> dict[str, Figures]:
        every = {
            "this model": self.model,
            "linear model": self.linear,
            "position in the video": self.position,
            "constant": self.constant,
        }
        return {name: figures for name, figures in every.items() if figures}

    def blocks(self) -> list[Block]:
        rows = [[name, one.auroc, one.average_precision, one.log_loss] for name, one in self.contenders().items()]
        return [Table([f"on {self.rows:,} rows", "AUROC", "average precision", "log loss"], rows), self.verdict]
