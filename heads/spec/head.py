"""A kind of head, and one with its settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from heads.spec.bands import Bands
from heads.spec.columns import Columns
from heads.spec.export import Export
from heads.spec.inputs import Inputs
from heads.spec.labels import Labels
from heads.spec.metrics import Metrics
from heads.spec.settings import Fitted, Options, SettingValues
from heads.spec.task import Task


@dataclass(frozen=True)
class Head:
    kind: str
    columns: Columns
    inputs: type[Inputs]
    labels: type[Labels]
    task: type[Task]
    bands: type[Bands]
    metrics: type[Metrics]
    options: type[Options] = Options
    fitted: type[Fitted] = Fitted
    export: type[Export] | None = None

    def setting_names(self) -> list[str]:
        return [*self.options.names(), *self.fitted.names()]

    def spec(self, settings: Mapping[str, Any]) -> "HeadSpec":
        """From one mapping of options and fitted values, as users write them and a model stores them."""
        fitted = {name: value for name, value in settings.items() if name in self.fitted.names()}
        options = {name: value for name, value in settings.items() if name not in fitted}
        return HeadSpec(self, self.options.model_validate(options), self.fitted.model_validate(fitted))


class HeadSpec:
    """A head's parts, with the settings of one model. It never changes."""

    def __init__(self, head: Head, options: Options, fitted: Fitted) -> None:
        self.head, self.options, self.fitted = head, options, fitted
        self.kind, self.columns, self.width = head.kind, head.columns, options.width
        self.windowing = options.windowing()
        self.inputs = head.inputs(head.columns, options, fitted)
        self.labels = head.labels(head.columns, options, fitted)
        self.task = head.task(head.columns, options, fitted)
        self.bands = head.bands(head.columns, options, fitted)
        self.metrics = head.metrics(head.columns, options, fitted)
        self.bands.check()
        self.export = head.export(head.columns, options, fitted) if head.export else None

    def settings(self) -> SettingValues:
        return self.options.model_dump() | self.fitted.model_dump()

    def given(self) -> SettingValues:
        return self.options.given() | self.fitted.given()

    def inherited(self, given: SettingValues) -> SettingValues:
        """The settings of a model that is retrained from this one, and `given` these."""
        return self.options.inherited() | self.bands.inherited(given) | given

    def band_classes(self) -> dict[str, str]:
        return self.bands.classes() or {name: name for name in self.labels.class_names()}

    def headline_band(self) -> str:
        """The one that somebody acts on."""
        return [band for band, name in self.band_classes().items() if name == self.labels.positive_class()][-1]

    def updated(self, **settings: Any) -> "HeadSpec":
        return self.head.spec(self.given() | settings)

    def unfitted(self) -> "HeadSpec":
        """It reads what this one does, and refuses no row for being unlike the training rows."""
        return self.head.spec(self.options.given())

    def with_width(self, width: int) -> "HeadSpec":
        return self.updated(**{self.options.width_name(): width})
