"""The danger head's columns and parts."""

from heads.danger.bands import DangerBands
from heads.danger.export import DangerExport
from heads.danger.inputs import VALID, DangerInputs
from heads.danger.labels import EVENT_TIME, DangerLabels
from heads.danger.metrics import DangerMetrics
from heads.danger.settings import DangerFitted, DangerOptions
from heads.danger.task import DangerTask
from heads.spec import Columns, Head

COLUMNS = Columns(
    id="clip_id",
    group="video_id",
    features={"belief_content": 2},
    inputs=(VALID, "frame_time"),
    masks=(VALID,),
    labels=("tta", "danger", "hazard", EVENT_TIME),
    numbered=("hazard",),
)
DANGER = Head(
    kind="danger",
    columns=COLUMNS,
    inputs=DangerInputs,
    labels=DangerLabels,
    task=DangerTask,
    bands=DangerBands,
    metrics=DangerMetrics,
    options=DangerOptions,
    fitted=DangerFitted,
    export=DangerExport,
)
