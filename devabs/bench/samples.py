"""Two models that need only torch, so that any device can be timed."""

import itertools

import torch
from torch import nn


class SharedExpertBlock(nn.Module):
    """A dense mixture of gated experts beside a shared one."""

    def __init__(self, width: int = 1024, hidden: int = 512, experts: int = 8) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.router = nn.Linear(width, experts, bias=False)
        self.gate = nn.ModuleList(nn.Linear(width, hidden, bias=False) for _ in range(experts + 1))
        self.up = nn.ModuleList(nn.Linear(width, hidden, bias=False) for _ in range(experts + 1))
        self.down = nn.ModuleList(nn.Linear(hidden, width, bias=False) for _ in range(experts + 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.norm(x)
        outs = [d(nn.functional.silu(g(h)) * u(h)) for g, u, d in zip(self.gate, self.up, self.down)]
        share = self.router(h).softmax(-1)
        return x + outs[-1] + sum(share[:, i : i + 1] * o for i, o in enumerate(outs[:-1]))


class Ranker(nn.Module):
    """A multi-task recommender: embedding tables, expert MLPs, one gate and tower per task."""

    def __init__(self, tables: int = 16, dim: int = 64, experts: int = 8, tasks: int = 4) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(10_000, dim) for _ in range(tables))
        self.dense = _mlp(32, 256, dim)
        width = dim * (tables + 1)
        self.experts = nn.ModuleList(_mlp(width, 512, 256, 128) for _ in range(experts))
        self.gates = nn.ModuleList(nn.Linear(width, experts) for _ in range(tasks))
        self.towers = nn.ModuleList(_mlp(128, 128, 64, 8) for _ in range(tasks))

    def forward(self, ids: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
        x = torch.cat([t(ids[:, i]).mean(1) for i, t in enumerate(self.tables)] + [self.dense(dense)], -1)
        mix = torch.stack([e(x) for e in self.experts], 1)
        return torch.cat([t((g(x).softmax(-1)[..., None] * mix).sum(1)) for g, t in zip(self.gates, self.towers)], -1)


def _mlp(*sizes: int) -> nn.Module:
    layers = [m for a, b in itertools.pairwise(sizes) for m in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


SAMPLES = {
    "moe": lambda: (nn.Sequential(*(SharedExpertBlock() for _ in range(4))), (torch.randn(8, 1024),)),
    "ranker": lambda: (Ranker(), (torch.randint(0, 10_000, (64, 16, 8)), torch.randn(64, 32))),
}
