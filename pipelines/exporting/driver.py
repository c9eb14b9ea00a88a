"""`export`: write a model version as a state dict, or as an ONNX graph that has been checked."""

import json
from typing import get_args

import safetensors.torch
from pydantic_core import to_jsonable_python

from heads.model import Model
from pipelines.base.errors import UsageError
from pipelines.exporting.results import ExportResult, Format
from pipelines.registry.model_ref import ModelRef
from pipelines.registry.records import Version
from pipelines.session import Session
from pipelines.storage.location import Location

ONNX_MAX_BYTES = 2_000_000_000  # a protobuf message holds 2 GiB, and the graph needs some of that


def export(session: Session, ref: ModelRef, file: Location) -> ExportResult:
    file_format = _format_of(file)
    file.require_writable()
    if file.is_local and file.exists() and not file.info().is_file:
        raise UsageError(f"{file} is a folder.", "Name the file to write.")
    version = session.registry.resolve(ref)
    model = session.registry.download(version).model
    result = ExportResult(model_name=version.name, model_version=version.number, file=str(file), format=file_format)
    if file_format == "onnx":
        return _write_onnx(version, model, file, result)
    with file.staged() as staged:
        staged.write_bytes(safetensors.torch.save(model.weights, _metadata(version, model)))
    return result


def _format_of(file: Location) -> Format:
    formats: tuple[Format, ...] = get_args(Format)
    for file_format in formats:
        if file.name.lower().endswith(f".{file_format}"):
            return file_format
    raise UsageError(f"Can't tell which format to write {file} in.", "End its name in .safetensors or .onnx.")


def _write_onnx(version: Version, model: Model, file: Location, result: ExportResult) -> ExportResult:
    part, instead = model.spec.export, "Export its weights, to a .safetensors file."
    if part is None:
        raise UsageError(f"{version} is a {model.spec.kind} head, which has no ONNX form.", instead)
    if sum(weight.nbytes for weight in model.weights.values()) > ONNX_MAX_BYTES:
        raise UsageError(f"{version} has more than the 2 GB of weights that one ONNX file holds.", instead)

    from pipelines.exporting import check, onnx_graph

    with onnx_graph.borrowed_process(), file.staged() as staged:
        graph = onnx_graph.trace(model, part, _metadata(version, model))
        staged.write_bytes(graph.content)
        max_error = check.require_same_scores(model, part, staged)
    return result.updated(inputs=graph.inputs, outputs=graph.outputs, max_error=max_error)


def _metadata(version: Version, model: Model) -> dict[str, str]:
    """Both formats hold strings alone, so any other value is JSON."""
    spec = model.spec
    origin = {"model_name": version.name, "model_version": version.number, "head": spec.kind}
    resolved = spec.export.metadata() if spec.export else {}
    values = spec.settings() | resolved | origin | {"backbone": model.backbone}
    return {
        name: value if isinstance(value, str) else json.dumps(to_jsonable_python(value))
        for name, value in values.items()
        if value is not None
    }
