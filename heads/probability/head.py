"""The probability head's columns and parts."""

from heads.probability.bands import ProbabilityBands
from heads.probability.export import ProbabilityExport
from heads.probability.inputs import ProbabilityInputs
from heads.probability.labels import ProbabilityLabels
from heads.probability.metrics import ProbabilityMetrics
from heads.probability.settings import ProbabilityFitted, ProbabilityOptions
from heads.probability.task import ProbabilityTask
from heads.spec import Columns, Head

COLUMNS = Columns(
    id="customer_id",
    date="as_of",
    features={"hidden_states": 2, "pooled": 1},
    inputs=("tx_length",),
    masks=("tx_length",),
    labels=("label",),
)
PROBABILITY = Head(
    kind="probability",
    columns=COLUMNS,
    inputs=ProbabilityInputs,
    labels=ProbabilityLabels,
    task=ProbabilityTask,
    bands=ProbabilityBands,
    metrics=ProbabilityMetrics,
    options=ProbabilityOptions,
    fitted=ProbabilityFitted,
    export=ProbabilityExport,
)
