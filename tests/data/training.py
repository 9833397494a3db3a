"""A small training run that leaks. To make training.pickle again, in this folder:

torchkeel run --record training.pickle training.py && python training.py --hide-folders
"""

import pickle
import sys
from pathlib import Path

import torch
from torch import nn

WIDTH, BATCH, STEPS = 256, 512, 4


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH, WIDTH), requires_grad=False)

    def forward(self, x):
        return x @ self.weight


def train():
    model = nn.Sequential(
        nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), Scale()
    )
    optimizer = torch.optim.Adam(model.parameters())
    outputs = []
    for _ in range(STEPS):
        output = model(torch.randn(BATCH, WIDTH))
        output.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        outputs.append(output.detach())


def hide_folders(path):
    data = pickle.loads(path.read_bytes())
    holders = [*data["device_traces"][0], *data["torchkeel"]["peaks"][0]["blocks"]]
    holders += [block for segment in data["segments"] for block in segment["blocks"]]
    for holder in holders:
        for frame in holder["frames"] + holder.get("free_frames", []):
            _, is_library, inside = frame["filename"].rpartition("site-packages/")
            frame["filename"] = f"site-packages/{inside}" if is_library else Path(inside).name
    path.write_bytes(pickle.dumps(data, 4))


if __name__ == "__main__":
    hide_folders(Path("training.pickle")) if "--hide-folders" in sys.argv else train()
