"""The gate's second question: are the bands that would ship fit to act on? A model may rank well and never alert."""

import numpy as np

from heads.metrics.bootstrap import Resamples
from heads.rows import Array
from heads.spec import HeadSpec
from pipelines.evaluation.held_out import Judged
from pipelines.quality.bands import is_flagged, share_of
from pipelines.registry.records import BandEvidence, Flagging

CLEAR_LOSS = 0.05  # of agreement. Less comes of any small change in a band's size
NEARLY_ALL = 0.95  # of the negatives


def compare_bands(spec: HeadSpec, ours: Judged, theirs: Judged | None) -> BandEvidence:
    positive, resamples = spec.labels.is_positive(ours.targets), Resamples(ours.groups)
    flagged = is_flagged(spec, ours.scores)
    agreement = _agreement(flagged, positive, resamples)
    challenger = _flagging(flagged, positive, agreement)
    if theirs is None:
        return BandEvidence(band=spec.headline_band(), challenger=challenger, incumbent=None, worse_in=0)
    their_flagged = is_flagged(spec, theirs.scores)
    their_agreement = _agreement(their_flagged, positive, resamples)
    return BandEvidence(
        band=spec.headline_band(),
        challenger=challenger,
        incumbent=_flagging(their_flagged, positive, their_agreement),
        worse_in=float((agreement < their_agreement)[1:].mean()),
    )


def _agreement(flagged: Array, positive: Array, resamples: Resamples) -> Array:
    """Matthews correlation, for the sample and each resample. It is 0 for a band of everything, or of nothing."""
    flag_rate, prevalence = resamples.mean(flagged), resamples.mean(positive)
    covariance = resamples.mean(flagged & positive) - flag_rate * prevalence
    spread = np.sqrt(flag_rate * (1 - flag_rate) * prevalence * (1 - prevalence))
    agreement: Array = np.divide(covariance, spread, out=np.zeros_like(spread), where=spread > 0)
    return agreement


def _flagging(flagged: Array, positive: Array, agreement: Array) -> Flagging:
    return Flagging(
        rows=int(flagged.sum()),
        recall=share_of(flagged[positive]),
        false_positive_rate=share_of(flagged[~positive]),
        agreement=float(agreement[0]),
    )


def band_shortfall(evidence: BandEvidence, confidence: float) -> str | None:
    ours, theirs = evidence.challenger, evidence.incumbent
    if (useless := _uselessness(ours)) and not (theirs and _uselessness(theirs)):
        return f"its {evidence.band} band {useless}"
    if theirs and ours.agreement < theirs.agreement - CLEAR_LOSS and evidence.worse_in >= confidence:
        both = f"it {_in_words(ours)}, and the champion's {_in_words(theirs)}"
        return f"its {evidence.band} band is clearly worse: {both}"
    return None


def _uselessness(band: Flagging) -> str | None:
    if not band.rows and band.recall is not None:
        return "flags none of the rows"
    if (band.false_positive_rate or 0) >= NEARLY_ALL:
        return f"flags nearly everything, with {band.false_positive_rate:.1%} of the negatives"
    return None


def _in_words(band: Flagging) -> str:
    recall, false_positives = band.recall or 0, band.false_positive_rate or 0
    return f"catches {recall:.0%} of the positives and flags {false_positives:.1%} of the negatives"
