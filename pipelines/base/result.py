"""What a function of the API returns, and its command prints."""

from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict

from pipelines.base.display import Block, Facts, as_html, as_text


class Result(BaseModel):
    """Its attributes are the keys of its JSON. One that has a default is in the JSON only if it was given."""

    model_config = ConfigDict(frozen=True, serialize_by_alias=True, validate_by_name=True, defer_build=True)
    shown_on_failure: ClassVar[bool] = False

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return self.model_dump(exclude_unset=True)

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __contains__(self, key: str) -> bool:
        return key in self.to_dict()

    def updated(self, **values: object) -> Self:
        return self.model_copy(update=values)

    def blocks(self) -> list[Block]:
        return [Facts(self.to_dict())]

    def __str__(self) -> str:
        return as_text(self.blocks())

    def _repr_html_(self) -> str:
        return as_html(self.blocks())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


class ModelResult(Result):
    model_name: str
    model_version: int

    @property
    def model(self) -> str:
        """As every function takes it."""
        return f"{self.model_name}/{self.model_version}"
