"""What published scores tell of their clips' frames, so that labels can be joined without the features."""

import numpy as np
import pyarrow as pa

from heads.danger.settings import TIME, VALID
from heads.rows import Array
from heads.rows.ragged import by_row, edges_of
from heads.rows.sequences import column_of, list_lengths, to_lists
from heads.rows.windows import FRAME

TIMES_ASSUMED = "times_assumed"  # a column: each clip's frames were all given the time of its last
VIDEOS_APART = 2.0**32  # in frames, on one axis for all the videos


def inputs_from_scores(scores: pa.Table) -> dict[str, pa.Array]:
    by_frame = column_of(scores, "frame_danger")
    lengths, valid = list_lengths(by_frame), by_frame.flatten().is_valid().to_numpy(zero_copy_only=False)
    inputs = {VALID: to_lists(valid, lengths)}
    has_times = "time" in scores.column_names and pa.types.is_floating(scores["time"].type)
    if TIME in scores.column_names or not has_times:
        return inputs
    times = scores["time"].to_numpy()
    if FRAME not in scores.column_names or scores[FRAME].null_count:
        assumed = to_lists(np.repeat(times, lengths), lengths)
        return inputs | {TIME: assumed, TIMES_ASSUMED: pa.repeat(True, len(scores))}
    return inputs | {TIME: to_lists(_times_between_windows(scores, times, lengths, valid), lengths)}


def _times_between_windows(scores: pa.Table, times: Array, lengths: Array, valid: Array) -> Array:
    """Exact with a stride of one, or a steady frame rate."""
    videos = column_of(scores, "video_id").dictionary_encode().indices.to_numpy()
    frames_to_go = np.repeat(edges_of(lengths)[1:], lengths) - 1 - np.arange(len(valid))
    places = np.repeat(videos * VIDEOS_APART + scores[FRAME].to_numpy(), lengths) - frames_to_go
    timed = places[by_row(np.maximum, np.arange(len(valid)) * valid, lengths, 0)]  # each window's last valid frame
    order = timed.argsort()
    found: Array = np.interp(places, timed[order], times[order])
    return found
