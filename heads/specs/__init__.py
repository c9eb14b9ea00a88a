"""The table of heads. A new head is one spec module and one line here."""

from heads.specs.base import HeadSpec
from heads.specs.danger import DangerSpec
from heads.specs.probability import ProbabilitySpec

SPECS: dict[str, type[HeadSpec]] = {"danger": DangerSpec, "probability": ProbabilitySpec}

__all__ = ["SPECS", "HeadSpec"]
