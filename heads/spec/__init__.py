"""What the pipelines need to know about a head, as a few small parts. docs/architecture.md says how to add one."""

from heads.spec.bands import BAND, Bands
from heads.spec.columns import Columns
from heads.spec.export import Export
from heads.spec.head import Head, HeadSpec
from heads.spec.inputs import Inputs
from heads.spec.labels import Labels
from heads.spec.metrics import Metrics
from heads.spec.settings import MAX_CLASSES, MAX_WIDTH, Fitted, Names, Options, SettingValues
from heads.spec.task import Task, Tensors

__all__ = [
    "BAND",
    "MAX_CLASSES",
    "MAX_WIDTH",
    "Bands",
    "Columns",
    "Export",
    "Fitted",
    "Head",
    "HeadSpec",
    "Inputs",
    "Labels",
    "Metrics",
    "Names",
    "Options",
    "SettingValues",
    "Task",
    "Tensors",
]
