"""The examples in the docs, with tiny backbones made on the spot."""

import os
import subprocess
import sys
from datetime import date, datetime

import av
import numpy as np
import pytest
import torch

from tests.processes import private_ray
from tests.support import ROOT, read, write

pytestmark = pytest.mark.ray
TINY = {"hidden_size": 8, "num_attention_heads": 2}


def run_example(name, *arguments, folder):
    script, env = ROOT / f"docs/examples/{name}.py", os.environ | private_ray(folder / "home")
    subprocess.run([sys.executable, script, *arguments, folder / "backbone"], check=True, env=env, timeout=300)


def test_videos_become_windows_of_four_joined_layers(tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    Dinov2Model(Dinov2Config(num_hidden_layers=6, image_size=224, patch_size=56, **TINY)).save_pretrained(
        tmp_path / "backbone"
    )
    with av.open(tmp_path / "007.mp4", "w") as video:
        stream = video.add_stream("mpeg4", rate=30, width=64, height=48)
        for shade in range(36):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), shade * 7, np.uint8))))
        video.mux(stream.encode())
    run_example("videos_to_cache", tmp_path, tmp_path / "cache", folder=tmp_path)
    table, features, _ = read("danger", tmp_path / "cache")
    assert (features.shape, features.dtype, table["video_id"].unique().to_pylist()) == (
        (6, 8, 32),
        torch.bfloat16,
        ["007"],
    )
    assert table["valid_frames"][1].as_py() == [False] * 5 + [True] * 3
    assert table["frame_time"][-1].as_py() == pytest.approx(np.arange(3, 11) / 10)


def test_retail_features_hold_nothing_from_their_date_on(tmp_path):
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "purchase", "cancelled", *map(str, range(300))]
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(tmp_path / "backbone")
    BertModel(BertConfig(vocab_size=len(words), num_hidden_layers=1, intermediate_size=8, **TINY)).save_pretrained(
        tmp_path / "backbone"
    )
    # The two customers have the same past, and only the first goes on to cancel, from the stroke of midnight.
    lines = {
        "InvoiceNo": ["1", "2", "C3", "C4", "5"],
        "CustomerID": [1.0, 2.0, 1.0, 1.0, None],
        "InvoiceDate": [datetime(2011, 1, 5)] * 2 + [datetime(2011, 9, 1), datetime(2011, 10, 1), datetime(2011, 1, 5)],
        "Quantity": [3.0] * 5,
        "UnitPrice": [2.0] * 5,
    }
    run_example("retail_to_cache", write(tmp_path / "lines.parquet", lines), tmp_path / "caches", folder=tmp_path)
    table, pooled, _ = read("probability", tmp_path / "caches/test")
    assert table.to_pydict() == {
        "tx_length": [1, 1],
        "customer_id": [1, 2],
        "label": [2, 0],
        "as_of": [date(2011, 9, 1)] * 2,
    }
    torch.testing.assert_close(pooled[0], pooled[1])
    assert read("probability", tmp_path / "caches/train")[0]["label"].to_pylist() == [0] * 4
