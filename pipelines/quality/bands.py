"""What each band holds, and what a review budget would find."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heads.rows import Array
from heads.rows.targets import Targets
from heads.spec import BAND, HeadSpec
from pipelines.quality.results import BandQuality, Lift

BUDGETS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2)
FEWEST_REVIEWED = 5


def is_flagged(spec: HeadSpec, scores: pa.Table) -> Array:
    flagged: Array = pc.equal(scores[BAND], spec.headline_band()).to_numpy()
    return flagged


def share_of(flags: Array) -> float | None:
    return float(flags.mean()) if len(flags) else None


def band_quality(spec: HeadSpec, scores: pa.Table, targets: Targets) -> dict[str, BandQuality]:
    class_of_band, class_names = spec.band_classes(), list(spec.labels.class_names())
    band_of = pc.index_in(scores[BAND], pa.array(list(class_of_band))).to_numpy()
    classes, bands = spec.labels.class_of(targets), {}
    for index, (band, class_name) in enumerate(class_of_band.items()):
        in_band, of_class = band_of == index, classes == class_names.index(class_name)
        bands[band] = BandQuality(
            cut_off=spec.bands.cut_offs().get(band),
            rows=int(in_band.sum()),
            share=float(in_band.mean()),
            precision=share_of(of_class[in_band]),
            recall=share_of(in_band[of_class]),
        )
    return bands


def lift_by_budget(scores: Array, positive: Array) -> list[Lift]:
    """Rows tied at the cut share the places left, so the order of rows doesn't matter."""
    lifts, ascending = [], np.sort(scores)
    for budget in BUDGETS:
        rows = round(budget * len(scores))
        if rows < FEWEST_REVIEWED or not positive.any():
            continue
        above, tied = scores > ascending[-rows], scores == ascending[-rows]
        found = positive[above].sum() + (rows - above.sum()) * positive[tied].mean()
        precision, recall = found / rows, found / positive.sum()
        lifts.append(
            Lift(budget=budget, rows=rows, precision=precision, recall=recall, lift=precision / positive.mean())
        )
    return lifts
