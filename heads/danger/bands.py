"""A clip's danger, and whether it is silent, to observe, or an alert."""

import numpy as np
import pyarrow as pa
from torch import Tensor

from heads.danger.inputs import clip_lengths, valid_flags
from heads.danger.labels import is_dangerous
from heads.danger.settings import DangerFitted, DangerOptions
from heads.rows import Array
from heads.rows.ragged import real_frames
from heads.rows.sequences import tensor_to_lists, to_lists
from heads.rows.targets import Targets
from heads.spec import BAND, Bands, SettingValues, Tensors

BANDS = ("silent", "observe", "alert")
# The most of the calm validation clips that a default cut-off may put in or above its band.
MOST_CALM = {"observe_from": 0.3, "alert_from": 0.1}


class DangerBands(Bands):
    options: DangerOptions
    fitted: DangerFitted

    score_column = "danger"
    told_of_a_peak = ("hazard",)
    has_smooth_score = True

    def smooth_score(self, logits: Tensors) -> Tensor:
        return logits["clip_logit"].sigmoid()

    def score_and_band(self, logits: Tensors) -> dict[str, pa.Array]:
        clip = self.smooth_score(logits).numpy()
        band = np.searchsorted([self.fitted.observe_from, self.fitted.alert_from], clip, side="right")
        return {"danger": pa.array(clip), BAND: pa.array(BANDS).take(band)}

    def output_columns(self, logits: Tensors, table: pa.Table) -> dict[str, pa.Array]:
        frames, lengths = logits["per_frame_logits"].sigmoid().numpy(), clip_lengths(table)
        inside = real_frames(lengths, frames.shape[1])
        columns = self.score_and_band(logits)
        columns["frame_danger"] = to_lists(frames[inside], lengths, valid_flags(table))
        if "hazard_logits" in logits:
            chances = logits["hazard_logits"].softmax(-1).numpy()
            columns |= {"hazard": pa.array(chances.argmax(1)), "hazard_probabilities": tensor_to_lists(chances)}
        return columns

    def classes(self) -> dict[str, str]:
        return dict(zip(BANDS, ("calm", "dangerous", "dangerous"), strict=True))

    def cut_offs(self) -> dict[str, float]:
        return {"observe": self.fitted.observe_from, "alert": self.fitted.alert_from}

    def cooldown(self) -> float:
        return self.options.cooldown

    def fit(self, logits: Tensors, targets: Targets, class_shares: Array) -> SettingValues:
        calm = np.sort(logits["clip_logit"].sigmoid().numpy()[~is_dangerous(targets)])
        rates, cut_offs = self._rates(), self.fitted.model_dump(include=set(MOST_CALM))
        fixed = [name for name in cut_offs if name in self.fitted.given() and name not in rates]
        for name, usual in cut_offs.items():
            if name in rates:
                cut_offs[name] = _cut_off(calm, rates[name])
            elif name not in fixed and len(calm):
                cut_offs[name] = max(usual, _cut_off(calm, MOST_CALM[name]))
        observe, alert = cut_offs["observe_from"], cut_offs["alert_from"]
        if observe > alert:  # the one that the user did not ask for gives way
            keeps_observe = "observe_from" in (*fixed, *rates) and "alert_from" not in fixed
            observe = alert = observe if keeps_observe else alert
        return {"observe_from": observe, "alert_from": alert, "fixed_cut_offs": fixed}

    def inherited(self, given: SettingValues) -> SettingValues:
        """Fitted cut-offs are fitted again; given ones carry over."""
        usual = DangerFitted().model_dump(include=set(MOST_CALM))
        own = self.fitted.model_dump(include=set(MOST_CALM))
        fixed = self.fitted.fixed_cut_offs
        if fixed is None:
            fixed = tuple(name for name in own if own[name] != usual[name] and name not in self._rates())
        kept = {name: own[name] for name in own if name in fixed}
        starting = usual | kept
        if starting["observe_from"] > starting["alert_from"]:
            return dict.fromkeys(own, *kept.values())
        return kept

    def _rates(self) -> dict[str, float]:
        rates = {"observe_from": self.options.observe_false_alarms, "alert_from": self.options.alert_false_alarms}
        return {name: rate for name, rate in rates.items() if rate}


def _cut_off(ascending: Array, rate: float) -> float:
    """The lowest that no more than `rate` of these scores reach."""
    highest_below = ascending[-1 - int(len(ascending) * rate)]
    return float(np.nextafter(highest_below, np.float32(2)))
