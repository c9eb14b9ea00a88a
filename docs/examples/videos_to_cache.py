"""Videos to a danger cache: python videos_to_cache.py VIDEO_FOLDER CACHE [BACKBONE]"""

import sys
from pathlib import Path

import av
import ray
import torch
from transformers import AutoModel

from riskheads import CacheWriter

FPS, WINDOW, STRIDE = 10, 8, 2
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def decode(path):
    """Frames [N, 224, 224, 3] at FPS, and their times in seconds."""
    frames, times = [], []
    with av.open(path) as video:
        for frame in video.decode(video=0):
            if frame.time >= len(frames) / FPS - 1e-3:
                frames.append(torch.from_numpy(frame.to_ndarray(width=224, height=224, format="rgb24")))
                times.append(frame.time)
    return torch.stack(frames), torch.tensor(times)


class Embed:
    def __init__(self, cache, backbone):
        self.cache, self.backbone = cache, backbone
        self.model = AutoModel.from_pretrained(backbone).eval().to("cuda" if torch.cuda.is_available() else "cpu")

    @torch.inference_mode()
    def features(self, frames):
        """Four layers from the upper half, each averaged over patches, joined."""
        pixels = ((frames / 255 - MEAN) / STD).permute(0, 3, 1, 2).to(self.model.device)
        _, *layers = self.model(pixel_values=pixels, output_hidden_states=True).hidden_states
        return torch.cat([layers[len(layers) * sixths // 6 - 1][:, 1:].mean(1) for sixths in (3, 4, 5, 6)], 1).cpu()

    def __call__(self, row):
        video_id, (frames, times) = Path(row["item"]).stem, decode(row["item"])
        features = torch.cat([self.features(some) for some in frames.split(16)])
        options = {"backbone": self.backbone, "dtype": "bf16", "window": WINDOW, "stride": STRIDE}
        with CacheWriter(self.cache, "danger", source=video_id, **options) as writer:
            writer.write(video_id=video_id, belief_content=features, frame_time=times)
        return {"windows": writer.rows_written}


if __name__ == "__main__":
    folder, cache, backbone = (*sys.argv[1:], "facebook/dinov2-small")[:3]
    videos = ray.data.from_items([str(path) for path in sorted(Path(folder).resolve().glob("*.mp4"))])
    gpus = int(ray.cluster_resources().get("GPU", 0))
    workers = ray.data.ActorPoolStrategy(size=gpus or int(ray.cluster_resources()["CPU"]))
    done = videos.map(Embed, fn_constructor_args=(cache, backbone), compute=workers, num_cpus=1, num_gpus=min(gpus, 1))
    print(sum(row["windows"] for row in done.iter_rows()), "windows are in", cache)
