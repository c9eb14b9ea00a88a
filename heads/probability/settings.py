"""The probability head's settings."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from heads.probability.network import ProbabilityHeadConfig
from heads.spec import MAX_CLASSES, MAX_WIDTH, Fitted, Names, Options, SettingValues

DEFAULTS = ProbabilityHeadConfig()
DISPUTE_CLASSES = ("unlikely", "ambiguous", "likely")


class ProbabilityOptions(Options):
    name: str = DEFAULTS.name
    width: int | None = Field(None, gt=0, le=MAX_WIDTH, alias="hidden_dim")
    num_tx_positions: int = Field(DEFAULTS.num_tx_positions, gt=0, le=MAX_WIDTH)
    mlp_hidden: int = Field(DEFAULTS.mlp_hidden, gt=0, le=MAX_WIDTH)
    dropout: float = Field(DEFAULTS.dropout, ge=0, lt=1)
    num_classes: int | None = Field(None, ge=2, le=MAX_CLASSES)
    classes: Names | None = Field(None, min_length=2, max_length=MAX_CLASSES)
    headline: str | None = None
    bands: Annotated[Literal["shares", "likeliest"], BeforeValidator(lambda rule: str(rule).lower())] | None = None
    band_shares: dict[str, Annotated[float, Field(ge=0, le=1)]] | None = None

    @model_validator(mode="after")
    def _classes_agree(self) -> Self:
        classes = self.class_list
        if self.num_classes not in (None, len(classes)):
            raise ValueError(f"classes names {len(classes)} classes, but the head has {self.num_classes}")
        if len({name.casefold() for name in classes}) < len(classes):
            raise ValueError("classes must differ in more than letter case")
        if self.headline_class not in classes:
            raise ValueError(f"headline must be one of the classes: {', '.join(classes)}")
        return self

    @model_validator(mode="after")
    def _band_shares_fit(self) -> Self:
        shares = self.band_shares or {}
        if shares and self.bands == "likeliest":
            raise ValueError("band_shares needs bands=shares")
        if unknown := shares.keys() - set(self.class_list):
            raise ValueError(f"band_shares names {min(unknown)}; the classes are {', '.join(self.class_list)}")
        total = sum(shares.values())
        if total > 1 + 1e-6 or (len(shares) == len(self.class_list) and total < 1 - 1e-6):
            raise ValueError(f"band_shares add up to {total:g}; leave out one band, which then takes the rest")
        return self

    @property
    def class_list(self) -> tuple[str, ...]:
        if self.classes is None and self.num_classes not in (None, len(DISPUTE_CLASSES)):
            return tuple(f"class_{index}" for index in range(self.num_classes or 0))
        return self.classes or DISPUTE_CLASSES

    @property
    def headline_class(self) -> str:
        return self.headline or self.class_list[-1]

    @property
    def headline_index(self) -> int:
        return self.class_list.index(self.headline_class)

    def of_cache(self) -> SettingValues:
        return {"num_tx_positions": self.num_tx_positions}

    def interface(self) -> dict[str, object]:
        return {
            "hidden dim": self.width,
            "num tx positions": self.num_tx_positions,
            "class list": self.class_list,
            "headline class": self.headline_class,
        }

    def inherited(self) -> SettingValues:
        return self.model_dump(exclude={"width", "dropout", "bands", "band_shares"}, exclude_none=True)


class ProbabilityFitted(Fitted):
    temperature: float | None = Field(None, gt=0)
    cut_offs: dict[str, float] | None = None  # by band, in the order in which they take rows
    allow_null_tx_length: bool = False
