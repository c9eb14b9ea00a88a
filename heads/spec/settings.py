"""A head's settings: those that the user chooses, and those that training fits. Users write both as `head.NAME`."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from heads.rows.windows import Windowing

MAX_WIDTH, MAX_CLASSES = 1 << 20, 1000
SettingValues = dict[str, Any]  # by the names that users write


def _split_commas(names: object) -> object:
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else names


Names = Annotated[tuple[str, ...], BeforeValidator(_split_commas)]


class _Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, serialize_by_alias=True
    )

    @classmethod
    def names(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    def given(self) -> SettingValues:
        """Those that were not left at their defaults."""
        return self.model_dump(exclude_unset=True)


class Options(_Settings):
    """What the user chooses. A head may give `width`, that of its features, an alias."""

    width: int | None = Field(None, gt=0, le=MAX_WIDTH)

    @classmethod
    def width_name(cls) -> str:
        return cls.model_fields["width"].alias or "width"

    def windowing(self) -> Windowing | None:
        """How whole videos are cut into rows, if they are."""
        return None

    def of_cache(self) -> SettingValues:
        """Those, besides the width, that change what a cache holds."""
        return {}

    def of_targets(self) -> SettingValues:
        """Those, besides the `interface`, that change what is learnt from a label."""
        return {}

    def interface(self) -> dict[str, object]:
        """What readers of a champion's scores rely on, and so a challenger must share."""
        return {}

    def inherited(self) -> SettingValues:
        """Those that a retrained model takes from this one."""
        return {}


class Fitted(_Settings):
    """What training works out from the rows, unless the user has given it."""

    trained_with: Names = ()  # the masks that data must have
