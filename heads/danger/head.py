"""The danger head's columns and parts."""

from heads.danger.bands import DangerBands
from heads.danger.events import EVENT_END, EVENT_TIME
from heads.danger.export import DangerExport
from heads.danger.inputs import DangerInputs
from heads.danger.labels import VIDEO_DANGER, DangerLabels
from heads.danger.metrics import DangerMetrics
from heads.danger.settings import TIME, VALID, DangerFitted, DangerOptions
from heads.danger.task import DangerTask
from heads.spec import Columns, Head
from heads.spec.columns import Timeline

COLUMNS = Columns(
    id="clip_id",
    group="video_id",
    features={"belief_content": 2},
    inputs=(VALID, TIME),
    masks=(VALID,),
    labels=("tta", "danger", "hazard", EVENT_TIME, EVENT_END, VIDEO_DANGER),
    numbered=("hazard",),
    timeline=Timeline(time=TIME, mask=VALID, labels=("tta", "danger"), of_a_video={"danger": VIDEO_DANGER}),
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
