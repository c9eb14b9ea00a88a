"""What `export` gives."""

from typing import Literal

from pipelines.base.display import Block, Facts
from pipelines.base.result import ModelResult

Format = Literal["safetensors", "onnx"]


class ExportResult(ModelResult):
    file: str
    format: Format
    # For ONNX alone.
    inputs: list[str] | None = None
    outputs: list[str] | None = None
    max_error: float | None = None  # the largest difference from our own scores, on generated rows

    def blocks(self) -> list[Block]:
        max_error = None if self.max_error is None else f"{self.max_error:.1e}"  # as a plain number it shows as 0.000
        return [Facts(self.to_dict() | {"max_error": max_error})]
