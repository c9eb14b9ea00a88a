"""Generated features that behave like a backbone's: a weak signal under strong, correlated noise."""

from datetime import date

import numpy as np
import pyarrow as pa

from heads.rows import Array
from heads.rows.sequences import tensor_to_lists

FRAMES, FRAME_SECONDS, CLIPS_PER_VIDEO = 8, 0.1, 8
FACTORS = 24


def _embed(factors: Array, width: int, rng: np.random.Generator) -> Array:
    """The same backbone for every call: a fixed mixing, an offset, a few outsized channels, and noise."""
    backbone = np.random.default_rng(width)
    mixing = backbone.normal(size=(FACTORS, width)).astype(np.float32) / FACTORS**0.5
    offset, scale = backbone.normal(0, 0.5, width), backbone.lognormal(0, 0.4, width)
    noise = rng.standard_normal((*factors.shape[:-1], width), np.float32) * 0.5
    features: Array = ((factors.astype(np.float32) @ mixing + noise + offset) * scale).astype(np.float16)
    return features


def clips(videos: int, width: int, seed: int) -> pa.Table:
    """Half the videos end in a crash, whose approach shows in one factor, more in some videos than in others."""
    rng, count = np.random.default_rng(seed), videos * CLIPS_PER_VIDEO
    video = np.repeat(np.arange(videos), CLIPS_PER_VIDEO)
    clip_end = np.tile(np.arange(CLIPS_PER_VIDEO) * 0.5, videos)
    times = clip_end[:, None] + np.arange(1 - FRAMES, 1) * FRAME_SECONDS
    tta = np.where(rng.random(videos) < 0.5, rng.uniform(3.3, 4.5, videos), np.inf)[video, None] - times
    factors = rng.normal(0, 0.6, (videos, 1, FACTORS))[video] + rng.normal(0, 0.8, (count, FRAMES, FACTORS))
    factors[..., 0] += rng.uniform(1.5, 4, videos)[video, None] * np.exp(-tta.clip(min=0) / 2.5)
    valid = np.arange(FRAMES) >= np.where(clip_end == 0, 3, 0)[:, None]
    return pa.table(
        {
            "clip_id": [f"v{seed}-{number:04d}-{end:.1f}" for number, end in zip(video, clip_end, strict=True)],
            "video_id": [f"v{seed}-{number:04d}" for number in video],
            "belief_content": tensor_to_lists(_embed(factors, width, rng) * valid[..., None]),
            "valid_frames": tensor_to_lists(valid),
            "tta": tensor_to_lists(tta.astype(np.float32)),
        }
    )


def customers(count: int, width: int, seed: int, as_of: date = date(2026, 1, 1), shift: float = 0) -> pa.Table:
    """A customer's leaning colours each transaction. The text after them is unrelated noise."""
    rng = np.random.default_rng(seed)
    leaning, transactions = rng.normal(size=count) + shift, rng.geometric(0.15, count).clip(max=64)
    lengths = transactions + 1 + rng.integers(0, 6, count)
    owner = np.repeat(np.arange(count), lengths)
    is_transaction = np.arange(len(owner)) - (lengths.cumsum() - lengths)[owner] < transactions[owner]
    factors = rng.normal(0, 0.7, (count, FACTORS))[owner] + rng.normal(size=(len(owner), FACTORS))
    factors[:, 0] += np.where(is_transaction, 1.5 * leaning[owner], rng.normal(0, 4, len(owner)))
    label = np.searchsorted([0.6, 1.4], leaning + rng.normal(0, 0.6, count))
    positions = tensor_to_lists(_embed(factors, width, rng))
    return pa.table(
        {
            "customer_id": seed * 1_000_000 + np.arange(count),
            "as_of": pa.repeat(as_of, count),
            "hidden_states": pa.ListArray.from_arrays(np.r_[0, lengths.cumsum()].astype(np.int32), positions),
            "tx_length": transactions,
            "region": pa.array(["north", "south", "west"]).take(rng.integers(0, 3, count)),
            "label": pa.array(["unlikely", "ambiguous", "likely"]).take(label),
        }
    )
