"""Whole videos, and the same cut into clips by the plainest means."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

from heads.model import Model
from pipelines.features.specs import make_spec
from tests.support import WIDTH, random_weights, register, write


def video(name, frames, seed=0, width=WIDTH):
    features = np.random.default_rng([seed, frames]).standard_normal((frames, width), np.float32)
    return {"video_id": name, "belief_content": features, "frame_time": np.arange(frames) / 10}


def columns_of(rows):
    return {name: [np.asarray(row[name]).tolist() for row in rows] for name in rows[0]}


def write_videos(path, videos, **options):
    return write(Path(path), columns_of(videos), **options)


def save_npz(folder, videos):
    """Each is named by its file."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for one in videos:
        np.savez(Path(folder, f"{one['video_id']}.npz"), **{name: one[name] for name in one.keys() - {"video_id"}})
    return Path(folder)


def cut_by_hand(videos, window, stride):
    clips = []
    for one in videos:
        frames = len(one["belief_content"])
        is_valid = one.get("valid_frames", np.ones(frames, bool))
        for end in range(0, np.flatnonzero(is_valid)[-1] + 1, stride):
            at = np.arange(end + 1 - window, end + 1)
            valid = (at >= 0) & is_valid[at.clip(min=0)]
            if valid.any():
                by_frame = {name: values[at.clip(min=0)] for name, values in one.items() if np.ndim(values)}
                by_frame["belief_content"] = np.where(valid[:, None], by_frame["belief_content"], 0)
                clips.append(one | by_frame | {"clip_id": f"{one['video_id']}-{end:05d}", "valid_frames": valid})
    return columns_of(clips) if clips else {}


def alerts_by_hand(scores, cooldown):
    alerts = []
    flagged = [row for row in scores.to_pylist() if row["band"] == "alert"]
    for row in sorted(flagged, key=lambda row: (row["video_id"], row["time"])):
        last = alerts[-1] if alerts else None
        if not last or last["video_id"] != row["video_id"] or row["time"] - last["end"] > cooldown - 1e-6:
            alerts.append(last := {"video_id": row["video_id"], "start": row["time"], "peak": -1})
        last["end"] = row["time"]
        if row["danger"] > last["peak"]:
            told = {name: row[name] for name in ("hazard", "model_name", "model_version") if name in row}
            last.update(peak=row["danger"], peak_time=row["time"], **told)
    return alerts


def published_alerts(out):
    return sorted(pq.read_table(out).to_pylist(), key=lambda alert: (alert["video_id"], alert["start"]))


def alerting_model(session, share=0.2, seed=0, **options):
    """Random weights, with a cut-off that about that `share` of random windows reach."""
    weights = random_weights("danger", seed, n_hazards=3)
    head = Model(make_spec("danger", {"in_dim": WIDTH, "hidden": 16, "n_hazards": 3}), weights).head()
    cut_off = head(torch.randn(500, 4, WIDTH))["clip"].quantile(1 - share).item()
    return register(session, "danger", weights, **{"window": 4, "observe_from": 0, "alert_from": cut_off} | options)
