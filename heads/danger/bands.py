"""A clip's danger, and whether it is silent, to observe, or an alert."""

import numpy as np
import pyarrow as pa

from heads.danger.inputs import clip_lengths, valid_flags
from heads.danger.labels import is_dangerous
from heads.danger.settings import DangerFitted, DangerOptions
from heads.rows import Array
from heads.rows.ragged import real_frames
from heads.rows.sequences import tensor_to_lists, to_lists
from heads.rows.targets import Targets
from heads.spec import BAND, Bands, SettingValues, Tensors

BANDS = ("silent", "observe", "alert")


class DangerBands(Bands):
    options: DangerOptions
    fitted: DangerFitted

    score_column = "danger"

    def score_and_band(self, logits: Tensors) -> dict[str, pa.Array]:
        clip = logits["clip_logit"].sigmoid().numpy()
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

    def fit(self, logits: Tensors, targets: Targets) -> SettingValues:
        """Only a cut-off that has a false-alarm rate is fitted."""
        calm = np.sort(logits["clip_logit"].sigmoid().numpy()[~is_dangerous(targets)])
        alert_rate, observe_rate = self.options.alert_false_alarms, self.options.observe_false_alarms
        alert = _cut_off(calm, alert_rate) if alert_rate else self.fitted.alert_from
        observe = _cut_off(calm, observe_rate) if observe_rate else min(self.fitted.observe_from, alert)
        return {"observe_from": observe, "alert_from": max(alert, observe)}

    def inherited(self) -> SettingValues:
        """Fitted cut-offs are fitted again; given ones carry over."""
        usual = DangerFitted()
        observe = usual.observe_from if self.options.observe_false_alarms else self.fitted.observe_from
        alert = max(usual.alert_from, observe) if self.options.alert_false_alarms else self.fitted.alert_from
        return {"observe_from": min(observe, alert), "alert_from": alert}


def _cut_off(ascending: Array, rate: float) -> float:
    """The lowest that no more than `rate` of these scores reach."""
    highest_below = ascending[-1 - int(len(ascending) * rate)]
    return float(np.nextafter(highest_below, np.float32(2)))
