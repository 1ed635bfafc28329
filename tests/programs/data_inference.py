"""Batch inference: images in a folder for each class, a PyTorch model in a pool of actors, and files as results."""

from pathlib import Path

import numpy as np
import pandas as pd
import ray
import torch
from PIL import Image
from ray.data.datasource.partitioning import Partitioning

COLORS = ["red", "green", "blue"]

for color in COLORS:
    Path("images", color).mkdir(parents=True)
    for size in range(10, 18):
        Image.new("RGB", (size, size), color).save(f"images/{color}/{size}.png")

ray.init()
weights = ray.put(torch.eye(3))


class Classifier:
    def __init__(self, weights):
        self.layer = torch.nn.Linear(3, 3, bias=False)
        self.layer.load_state_dict({"weight": ray.get(weights)})

    def __call__(self, batch):
        with torch.inference_mode():
            scores = self.layer(torch.tensor(batch["image"]).float().mean(dim=(1, 2)))
        return {"color": batch["color"], "guess": np.array(COLORS)[scores.argmax(1).numpy()]}


by_color = Partitioning("dir", field_names=["color"], base_dir="images")
images = ray.data.read_images("images", size=(8, 8), partitioning=by_color)
pool = ray.data.ActorPoolStrategy(size=1)
images.map_batches(Classifier, fn_constructor_args=[weights], batch_size=4, compute=pool).write_csv("guesses")
guesses = pd.concat(map(pd.read_csv, Path("guesses").iterdir()))

batches = images.select_columns(["image"]).iter_torch_batches(batch_size=12)
assert [batch["image"].shape for batch in batches] == [(12, 8, 8, 3)] * 2
images.write_images("thumbnails", column="image")
assert {Image.open(path).size for path in Path("thumbnails").iterdir()} == {(8, 8)}
print("RESULT", (guesses["color"] == guesses["guess"]).sum(), "of", len(guesses))
