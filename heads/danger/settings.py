"""The danger head's settings."""

from typing import Self

from pydantic import Field, model_validator

from heads.danger.loss import HORIZON_SECONDS
from heads.danger.network import ATTENTION_HEADS
from heads.rows.windows import MAX_WINDOW, Windowing
from heads.spec import MAX_CLASSES, MAX_WIDTH, Fitted, Names, Options, SettingValues

MAX_FRAMES = 4096
VALID, TIME = "valid_frames", "frame_time"


class DangerOptions(Options):
    width: int | None = Field(None, gt=0, le=MAX_WIDTH, alias="in_dim")
    hidden: int = Field(512, gt=0, le=MAX_WIDTH, multiple_of=ATTENTION_HEADS)
    k_queries: int = Field(4, gt=0, le=MAX_FRAMES)
    dropout: float = Field(0.2, ge=0, lt=1)
    n_hazards: int = Field(0, ge=0, le=MAX_CLASSES)
    alert_lead: float = Field(2.0, gt=0, le=HORIZON_SECONDS)
    positions: bool = False
    window: int | None = Field(None, gt=0, le=MAX_WINDOW)
    stride: int | None = Field(None, gt=0, le=MAX_FRAMES)
    cooldown: float = Field(5.0, ge=0)
    observe_false_alarms: float | None = Field(None, gt=0, lt=1)
    alert_false_alarms: float | None = Field(None, gt=0, lt=1)

    @model_validator(mode="after")
    def _rates_are_ordered(self) -> Self:
        if (self.observe_false_alarms or 1) < (self.alert_false_alarms or 0):
            raise ValueError("observe_false_alarms must not be below alert_false_alarms")
        return self

    def windowing(self) -> Windowing | None:
        return Windowing(self.window, self.stride or 1) if self.window else None

    def of_cache(self) -> SettingValues:
        windowing = self.windowing()
        return {"window": windowing.length, "stride": windowing.stride} if windowing else {}

    def of_targets(self) -> SettingValues:
        return {"alert_lead": self.alert_lead}

    def interface(self) -> dict[str, object]:
        return {"in dim": self.width, "n hazards": self.n_hazards}

    def inherited(self) -> SettingValues:
        return self.model_dump(exclude={"width", "dropout", "stride"}, exclude_none=True)


class DangerFitted(Fitted):
    max_frames: int | None = Field(None, gt=0)
    observe_from: float = Field(0.1, ge=0)
    alert_from: float = Field(0.5, ge=0)
    fixed_cut_offs: Names | None = None  # those of the two that the user gave. Known only of a trained model

    @model_validator(mode="after")
    def _cut_offs_are_ordered(self) -> Self:
        if self.observe_from > self.alert_from:
            raise ValueError("observe_from must not be above alert_from")
        return self
