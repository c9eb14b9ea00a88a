"""A head as one graph, from raw rows to calibrated scores, for runtimes other than ours."""

from abc import abstractmethod
from typing import Any

import pyarrow as pa
from torch import Tensor, nn

from heads.rows import Arrays
from heads.spec.part import Part
from heads.spec.settings import SettingValues


class Export(Part):
    """`network` is always one that `Task.build` made."""

    @abstractmethod
    def module(self, network: Any) -> nn.Module:
        """Takes `inputs`, and returns a tuple of `output_names`. A graph can't raise, so a bad row comes out as NaN."""

    @abstractmethod
    def output_names(self) -> list[str]: ...

    @abstractmethod
    def inputs(self, features: Tensor) -> dict[str, Tensor]:
        """Good rows made of `features` [B, T, D], by column name in the module's order. Padding holds NaN.

        Each one's first axis is B, and its second, if it has one, is T.
        """

    @abstractmethod
    def first_layers(self, network: Any) -> list[nn.Linear]:
        """Those that read the features, and so tell what units they have."""

    @abstractmethod
    def expected_outputs(self, scores: pa.Table) -> Arrays:
        """What the module must give for rows that got these published `scores`."""

    def metadata(self) -> SettingValues:
        """What a reader of the outputs needs, and the settings leave unsaid."""
        return {}
