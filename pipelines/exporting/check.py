"""Whether an ONNX file gives the scores that we publish, on rows made to suit the model.

Shapes: B rows, T positions, D feature width, H outputs of the layers that read the features.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from heads.model import Model
from heads.rows import Arrays, ColumnError
from heads.scorer import Scorer
from heads.spec import Export
from pipelines.base.errors import RiskheadsError
from pipelines.exporting import onnx_graph

ROWS, LENGTH = 16, 5  # not the sizes that were traced
TOLERANCE = 1e-5
# A wider difference passes only if moving the weights by about their last bit moves our own scores nearly as far.
LAST_BIT, NUDGES, ROUNDING_MARGIN = 2.0**-23, 3, 30
RIDGE = 1e-6
NEGLIGIBLE_WEIGHT = 1e-30
REMEDY = "Nothing was written. Export to a .safetensors file, or try the versions in constraints.txt."


def require_same_scores(model: Model, part: Export, file: Path) -> float:
    """Returns the largest difference."""
    generator = torch.Generator().manual_seed(0)
    inputs = part.inputs(_plausible_features(part.first_layers(model.head()), generator))
    ours = _our_outputs(model, part, inputs)
    error = _largest_difference(onnx_graph.run(file, inputs), ours)
    if error <= TOLERANCE:
        return error
    # Features far from zero cancel against the bias, so that no two fp32 programs agree closely.
    nudged = [_our_outputs(_nudged(model, generator), part, inputs) for _ in range(NUDGES)]
    allowed = TOLERANCE + ROUNDING_MARGIN * max(_largest_difference(outputs, ours) for outputs in nudged)
    if error <= allowed:
        return error
    raise RiskheadsError(
        f"The ONNX graph's scores differ from the model's by {error:.2g}; rounding explains up to {allowed:.2g}.",
        REMEDY,
    )


@torch.no_grad()
def _plausible_features(layers: Sequence[nn.Linear], generator: torch.Generator) -> Tensor:
    """[B, T, D] that `layers` map to about N(0, 1). In other units, every score may be 0 or 1, and prove nothing."""
    weight = torch.cat([layer.weight for layer in layers]).double()  # [H, D]
    bias = torch.cat([layer.bias for layer in layers]).double()
    outputs, width = weight.shape
    gains = weight.norm(dim=0)
    gains[gains < NEGLIGIBLE_WEIGHT] = 1
    weight /= gains
    # Least squares for weight @ centre + bias = 0.
    gram = weight @ weight.T + RIDGE * torch.eye(outputs, dtype=torch.float64)
    centre = weight.T @ torch.linalg.solve(gram, -bias)
    noise = torch.randn(ROWS, LENGTH, width, generator=generator, dtype=torch.float64) * (outputs / width) ** 0.5
    features: Tensor = (centre + noise) / gains
    return features.float()


def _our_outputs(model: Model, part: Export, inputs: Mapping[str, Tensor]) -> Arrays:
    try:
        return part.expected_outputs(Scorer(model, "fp32").score_columns(**inputs))
    except ColumnError as error:
        raise RiskheadsError(f"The model refuses the rows made to check its ONNX graph: {error}.", REMEDY) from error


def _nudged(model: Model, generator: torch.Generator) -> Model:
    weights = {
        name: weight + weight * LAST_BIT * torch.randn(weight.shape, generator=generator, dtype=weight.dtype)
        for name, weight in model.weights.items()
    }
    return replace(model, weights=weights)


def _largest_difference(found: Arrays, expected: Arrays) -> float:
    """Infinite for a NaN or a wrong shape."""
    largest = 0.0
    for name, values in expected.items():
        if found[name].shape != values.shape or np.isnan(found[name]).any():
            return np.inf
        largest = max(largest, float(np.abs(found[name] - values).max()))
    return largest
