"""A customer's calibrated probabilities, and their band."""

import pyarrow as pa
import torch
from torch.nn import functional as F

from heads.probability import shares
from heads.probability.settings import ProbabilityFitted, ProbabilityOptions
from heads.rows import Array
from heads.rows.targets import Targets
from heads.spec import BAND, Bands, SettingValues, Tensors

# Wide enough for any trained head, yet a separable validation set can't drive probabilities to 0 and 1.
TEMPERATURE_RANGE = (0.25, 16.0)
RULE_SETTINGS = {"bands", "band_shares", "cut_offs"}


class ProbabilityBands(Bands):
    options: ProbabilityOptions
    fitted: ProbabilityFitted

    score_column = "score"
    has_smooth_score = True

    def smooth_score(self, logits: Tensors) -> torch.Tensor:
        return _smooth_chances(logits, self.fitted.temperature)[:, self.options.headline_index]

    def score_and_band(self, logits: Tensors) -> dict[str, pa.Array]:
        chances, classes = _chances(logits, self.fitted.temperature), self.options.class_list
        if cut_offs := self.cut_offs():
            bands = shares.assign(chances, {classes.index(name): value for name, value in cut_offs.items()})
        else:
            bands = chances.argmax(1)
        return {"score": pa.array(chances[:, self.options.headline_index]), BAND: pa.array(classes).take(bands)}

    def output_columns(self, logits: Tensors, table: pa.Table) -> dict[str, pa.Array]:
        by_class = zip(self.probability_columns(), _chances(logits, self.fitted.temperature).T, strict=True)
        return self.score_and_band(logits) | {name: pa.array(chance) for name, chance in by_class}

    def probability_columns(self) -> list[str]:
        return [f"p_{name}" for name in self.options.class_list]

    def cut_offs(self) -> dict[str, float]:
        return self.fitted.cut_offs or {}

    def check(self) -> None:
        named, classes = set(self.cut_offs()), set(self.options.class_list)
        if named and self.options.bands == "likeliest":
            raise ValueError("cut_offs needs bands=shares")
        if named and not (named < classes and len(named) == len(classes) - 1):
            raise ValueError(f"cut_offs must name all but one of the classes: {', '.join(self.options.class_list)}")

    def fit(self, logits: Tensors, targets: Targets, class_shares: Array) -> SettingValues:
        temperature = self.fitted.temperature or _best_temperature(logits, targets)
        if self.options.bands == "likeliest":
            return {"temperature": temperature}
        cut_offs = self.cut_offs()
        if not cut_offs:
            by_index = shares.fit_cut_offs(_chances(logits, temperature), self._shares_in_turn(class_shares))
            cut_offs = {self.options.class_list[index]: value for index, value in by_index.items()}
        return {"temperature": temperature, "bands": "shares", "cut_offs": cut_offs}

    def _shares_in_turn(self, class_shares: Array) -> dict[int, float]:
        """After the headline come the bands that were given a share, and then the others, the rarest first."""
        classes, headline = self.options.class_list, self.options.headline_index
        given = {classes.index(name): share for name, share in (self.options.band_shares or {}).items()}
        order = sorted(
            range(len(classes)), key=lambda index: (index != headline, index not in given, class_shares[index])
        )
        wanted = {index: given.get(index, float(class_shares[index])) for index in order}
        if order[-1] in given and headline not in given:  # every other band was given its share
            wanted[headline] = max(0.0, 1 - sum(given.values()))
        del wanted[order[-1]]
        return wanted

    def unfitted(self) -> str | None:
        if self.cut_offs():
            return None
        if self.options.band_shares:
            return "band_shares"
        return "bands=shares" if self.options.bands == "shares" else None

    def as_trained(self, settings: SettingValues) -> SettingValues:
        return settings | {"bands": self.options.bands or "shares"}

    def rule(self, given: SettingValues) -> SettingValues:
        if given.keys() & RULE_SETTINGS:
            return {}
        return {"bands": "shares" if self.cut_offs() else "likeliest"}

    def inherited(self, given: SettingValues) -> SettingValues:
        rule = self.rule(given)
        return rule | {"band_shares": self.options.band_shares} if rule and self.options.band_shares else rule


def _smooth_chances(logits: Tensors, temperature: float | None) -> torch.Tensor:
    return (logits["logits"] / (temperature or 1)).softmax(-1)


def _chances(logits: Tensors, temperature: float | None) -> Array:
    return _smooth_chances(logits, temperature).numpy()


def _best_temperature(logits: Tensors, targets: Targets) -> float:
    from scipy.optimize import minimize_scalar

    raw, labels = logits["logits"].double(), torch.from_numpy(targets["label"])
    return float(minimize_scalar(lambda t: float(F.cross_entropy(raw / t, labels)), bounds=TEMPERATURE_RANGE).x)
