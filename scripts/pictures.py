"""Draws the README's pictures: ``python scripts/pictures.py [result.json]``.

``result.json`` is from ``benchmarks/tables.py``. Without it, the plan alone is drawn. Needs Chromium and the simulator.
"""

import html
import json
import os
import subprocess
import sys
import tempfile
from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn

import devabs
from devabs.bench.contenders import BY_HAND, DEVABS, REDUCE_OVERHEAD

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {REDUCE_OVERHEAD: "#b6bfcb", BY_HAND: "#7fa9d8", DEVABS: "#ee8a3c"}
LEFT, WIDTH, ROW = 120, 550, 40


def chart(result: dict) -> str:
    rows = [row for label, row in result["jobs"].items() if label.split()[0] in ("fitted", "judged")]
    scale = WIDTH / max(row["contenders"][name]["median_us"] for row in rows for name in COLOURS)
    parts = [f'<text x="12" y="20">Median µs per call on an {result["hardware"]}. Shorter is faster.</text>']
    for number, (name, colour) in enumerate(COLOURS.items()):
        x = LEFT + 150 * number
        parts.append(f'<rect x="{x}" y="32" width="10" height="10" fill="{colour}"/>')
        parts.append(f'<text x="{x + 15}" y="41">{name}</text>')
    top = 56
    for unseen in (False, True):
        group = [row for row in rows if (row["unseen"] or ":" in row["workload"]) == unseen]
        if unseen and group:
            parts.append(f'<text x="12" y="{top + 14}">Models that devabs was not fitted to</text>')
            top += 26
        for row in group:
            title = html.escape(row["workload"].rpartition(":")[2])
            parts.append(f'<text x="{LEFT - 8}" y="{top + 20}" text-anchor="end">{title}</text>')
            for number, (name, colour) in enumerate(COLOURS.items()):
                time, y = row["contenders"][name]["median_us"], top + 11 * number
                parts.append(f'<rect x="{LEFT}" y="{y}" width="{time * scale:.0f}" height="10" fill="{colour}"/>')
                parts.append(f'<text x="{LEFT + time * scale + 4:.0f}" y="{y + 9}" font-size="10">{time:.0f}</text>')
            top += ROW
    size = f'width="{LEFT + WIDTH + 50}" height="{top + 4}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#1c2430">'
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])


class Inception(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.branch1 = self.convolution(96, 32, 1)
        self.branch2 = nn.Sequential(self.convolution(96, 48, 1), self.convolution(48, 32, 3))
        self.branch3 = nn.Sequential(self.convolution(96, 16, 1), self.convolution(16, 32, 5))

    @staticmethod
    def convolution(given: int, made: int, size: int) -> nn.Module:
        conv = nn.Conv2d(given, made, size, padding=size // 2, bias=False)
        return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(made), relu=nn.ReLU()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.branch1(x), self.branch2(x), self.branch3(x)], 1)


def main(result: str | None = None) -> None:
    if result:
        (DOCS / "speed.svg").write_text(chart(json.loads(Path(result).read_text())), "utf-8")
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        report = devabs.explain(Inception().eval(), torch.randn(1, 96, 28, 28), device="sim", streams=3)
        report.save(path := Path(scratch, "plan.html"))
        flags = ["--headless", "--hide-scrollbars", "--window-size=1200,400", f"--user-data-dir={scratch}"]
        flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)  # or it refuses to start
        subprocess.run(["chromium", *flags, f"--screenshot={DOCS / 'plan.png'}", path.as_uri()], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
