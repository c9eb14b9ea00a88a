"""A bundle as an MLflow model that loads and serves without riskheads installed."""

from importlib import metadata
from pathlib import Path
from typing import Any

import pyarrow as pa

import heads
from heads.scorer import Scorer
from pipelines.registry.bundle import Bundle

BUNDLE_PATH = "artifacts/head"
REQUIREMENTS = ("mlflow", "numpy", "pandas", "pyarrow", "pydantic", "safetensors", "torch", "xxhash")


def export(bundle: Bundle, scratch: Path) -> Path:
    import mlflow.pyfunc

    files, exported = scratch / "head", scratch / "model"
    files.mkdir()
    bundle.save(files)
    spec = bundle.model.spec
    mlflow.pyfunc.save_model(
        str(exported),
        python_model=str(Path(__file__).with_name("pyfunc_model.py")),
        artifacts={"head": str(files)},
        code_paths=[str(Path(heads.__file__).parent)],
        signature=_signature(Scorer(bundle.model, "fp32").score_columns().schema),
        pip_requirements=[f"{name}=={metadata.version(name).partition('+')[0]}" for name in REQUIREMENTS],
        metadata={"head": spec.kind, "feature_width": spec.width, "backbone": bundle.model.backbone},
    )
    return exported


def _signature(outputs: pa.Schema) -> Any:
    """No inputs are declared: MLflow would drop a mask that is spelt otherwise, and the padding would be scored."""
    from mlflow.models import ModelSignature
    from mlflow.types.schema import Array, ColSpec, DataType, Schema

    def kind(arrow: pa.DataType) -> Any:
        if pa.types.is_list(arrow):
            return Array(kind(arrow.value_type))
        if pa.types.is_floating(arrow):
            return DataType.float
        return DataType.long if pa.types.is_integer(arrow) else DataType.string

    return ModelSignature(outputs=Schema([ColSpec(kind(field.type), field.name) for field in outputs]))
