"""What the parts of a head have in common."""

from abc import ABC

from heads.spec.columns import Columns
from heads.spec.settings import Fitted, Options


class Part(ABC):  # noqa: B024 (its subclasses have the abstract methods)
    def __init__(self, columns: Columns, options: Options, fitted: Fitted) -> None:
        self.columns, self.options, self.fitted = columns, options, fitted
