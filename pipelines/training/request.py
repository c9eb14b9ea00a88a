"""A request to train, and its inputs, checked before any work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from heads.model import Model
from heads.spec import HeadSpec
from pipelines.base.errors import UsageError
from pipelines.features.compatibility import fit_to_data, require_backbone
from pipelines.features.discovery import Data, discover
from pipelines.features.read_options import ReadOptions
from pipelines.features.specs import make_spec
from pipelines.keys.seen import SeenRows
from pipelines.labels.label_table import LabelTable
from pipelines.registry.bundle import Bundle
from pipelines.registry.model_ref import checked_name
from pipelines.registry.records import Version
from pipelines.runtime.workers import Workers
from pipelines.session import Session
from pipelines.storage.location import Location
from pipelines.training.index import class_weights
from pipelines.training.settings import TrainSettings
from pipelines.training.trials import Variant, variants


@dataclass(frozen=True)
class Start:
    """A version whose weights training starts from."""

    version: Version
    bundle: Bundle
    seen: SeenRows

    @classmethod
    def of(cls, session: Session, version: Version) -> "Start":
        return cls(version, session.registry.download(version), session.registry.seen_rows(version))

    def spec_for(self, head: str, given: Mapping[str, object]) -> HeadSpec:
        ours = self.bundle.model.spec
        if head != ours.kind:
            raise UsageError(f"{self.version} is a {ours.kind} head, not {head}.", "Check --init.")
        return make_spec(head, {ours.options.width_name(): ours.width} | ours.inherited(dict(given)))

    def require_fit(self, spec: HeadSpec) -> None:
        model = self.bundle.model
        try:
            Model(spec, model.weights).head()
            fits = spec.options.interface() == model.spec.options.interface()
        except RuntimeError:
            fits = False
        if not fits:
            raise UsageError(
                f"The head's sizes or classes are not those of {self.version}, whose weights it is to start from.",
                "Leave those settings out, or train without --init.",
            )


@dataclass(frozen=True)
class TrainRequest:
    name: str
    spec: HeadSpec
    settings: TrainSettings
    data: Location
    val: Location | None = None
    labels: Location | None = None
    workers: Workers | None = None
    read: ReadOptions = field(default_factory=ReadOptions)
    tried: Mapping[str, Sequence[object]] = field(default_factory=dict)
    start: Start | None = None
    only_with_new_rows: bool = False  # else the `start` is the result

    @property
    def split_columns(self) -> list[str]:
        return [self.settings.split_by] if self.settings.split_by else []


@dataclass(frozen=True)
class TrainInputs:
    spec: HeadSpec
    variants: list[Variant]
    backbone: str | None
    data: dict[str, Data]  # by role
    labels: LabelTable | None


def check_inputs(request: TrainRequest) -> TrainInputs:
    checked_name(request.name)
    spec, data = request.spec, {}
    backbone = request.start.bundle.model.backbone if request.start else None
    read = request.read.following(request.start.bundle.model.spec) if request.start else request.read
    for role, root in {"training": request.data, "validation": request.val}.items():
        if root:
            data[role] = discover([root])
            spec, found = fit_to_data(spec, data[role], read)
            require_backbone(root, found, backbone)
            backbone = backbone or found
    trials = variants(spec, request.settings, request.tried)
    for trial in trials:
        class_weights(spec, trial.settings, np.empty(0, int))
        if request.start:
            request.start.require_fit(trial.spec)
    labels = LabelTable(request.labels, spec, request.read, request.split_columns) if request.labels else None
    return TrainInputs(spec, trials, backbone, data, labels)
