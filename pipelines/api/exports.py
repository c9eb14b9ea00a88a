"""The function that takes a model out of the registry."""

from __future__ import annotations

from pipelines.api.arguments import Place
from pipelines.api.calls import api_function, open_session
from pipelines.exporting.results import ExportResult
from pipelines.registry.model_ref import ModelRef
from pipelines.storage.location import Location


@api_function
def export(model: str, *, to: Place, workspace: Place | None = None) -> ExportResult:
    """Write a model as one .safetensors or .onnx file."""
    with open_session(workspace) as session:
        from pipelines.exporting import driver

        return driver.export(session, ModelRef.parse(model), Location.of(to))
