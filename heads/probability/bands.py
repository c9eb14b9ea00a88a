"""A customer's calibrated probabilities, and the likeliest class as their band."""

import pyarrow as pa
import torch
from torch.nn import functional as F

from heads.probability.settings import ProbabilityFitted, ProbabilityOptions
from heads.rows import Array
from heads.rows.targets import Targets
from heads.spec import BAND, Bands, SettingValues, Tensors

# Wide enough for any trained head, yet a separable validation set can't drive probabilities to 0 and 1.
TEMPERATURE_RANGE = (0.25, 16.0)


class ProbabilityBands(Bands):
    options: ProbabilityOptions
    fitted: ProbabilityFitted

    score_column = "score"

    def _chances(self, logits: Tensors) -> Array:
        return (logits["logits"] / (self.fitted.temperature or 1)).softmax(-1).numpy()

    def score_and_band(self, logits: Tensors) -> dict[str, pa.Array]:
        chances = self._chances(logits)
        score = chances[:, self.options.headline_index]
        return {"score": pa.array(score), BAND: pa.array(self.options.class_list).take(chances.argmax(1))}

    def output_columns(self, logits: Tensors, table: pa.Table) -> dict[str, pa.Array]:
        by_class = zip(self.options.class_list, self._chances(logits).T, strict=True)
        return self.score_and_band(logits) | {f"p_{name}": pa.array(chance) for name, chance in by_class}

    def fit(self, logits: Tensors, targets: Targets) -> SettingValues:
        """Fit the temperature that minimises log loss, unless the user set one."""
        from scipy.optimize import minimize_scalar

        if self.fitted.temperature or not len(targets["label"]):
            return {}
        raw, labels = logits["logits"].double(), torch.from_numpy(targets["label"])
        best = minimize_scalar(lambda t: float(F.cross_entropy(raw / t, labels)), bounds=TEMPERATURE_RANGE)
        return {"temperature": float(best.x)}
