"""Kinds of network that transformers lacks, for the benchmark's workloads."""

import torch
from torch import Tensor, nn


def convolutions(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU()
    )


class UNet(nn.Module):
    def __init__(self, channels: int, depth: int) -> None:
        super().__init__()
        self.down = convolutions(channels, 2 * channels)
        self.inner = UNet(2 * channels, depth - 1) if depth > 1 else nn.Identity()
        self.up = convolutions(4 * channels, channels)

    def forward(self, images: Tensor) -> Tensor:
        skip = self.down(images)
        coarse = self.inner(nn.functional.max_pool2d(skip, 2))
        return self.up(torch.cat([skip, nn.functional.interpolate(coarse, scale_factor=2)], 1))


class Tagger(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.recurrent = nn.LSTM(width, width, num_layers=2)
        self.head = nn.Linear(width, 64)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.recurrent(self.embedding(tokens))[0])


class Recommender(nn.Module):
    def __init__(self, tables: int, rows: int, width: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, width) for _ in range(tables))
        self.head = nn.Sequential(nn.Linear(tables * tables, 512), nn.ReLU(), nn.Linear(512, 1))

    def forward(self, indices: Tensor) -> Tensor:
        pooled = [table(bags) for table, bags in zip(self.tables, indices, strict=True)]
        features = torch.stack(pooled, 1)
        return self.head((features @ features.mT).flatten(1))


class GraphNetwork(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.messages = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(layers))

    def forward(self, nodes: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        for message in self.messages:
            sent = message(torch.cat([nodes[sources], nodes[targets]], 1)).relu()
            nodes = nodes + torch.zeros_like(nodes).index_add(0, targets, sent) / 8
        return nodes
