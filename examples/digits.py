"""Trains a small convolutional net on handwritten digits, with each step as one replay.

It needs scikit-learn, which ships the UCI digits of E. Alpaydin and C. Kaynak. Run it as
``python examples/digits.py [device]``.
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn

import devabs

EPOCHS, BATCH, HELD_OUT = 12, 64, 360


def main(device: str | None = None) -> None:
    torch.manual_seed(0)
    with devabs.device_guard(device):
        place, digits = devabs.current_device().torch_device, load_digits()
        images = torch.tensor(digits.images, dtype=torch.float32, device=place)[:, None] / 16
        labels, order = torch.tensor(digits.target, device=place), torch.randperm(len(images), device=place)
        held_out, rest = order[:HELD_OUT], order[HELD_OUT:]

        features = nn.Conv2d(1, 32, 3, bias=False), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)
        model = nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.2), nn.Linear(288, 10)).to(place)
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, EPOCHS * len(rest.split(BATCH)))

        @devabs.compile(device=device)
        def step(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            return loss

        for epoch in range(EPOCHS):
            model.train()
            for batch in rest[torch.randperm(len(rest))].split(BATCH):
                loss = step(images[batch], labels[batch])
                scheduler.step()
            with torch.no_grad():
                is_right = model.eval()(images[held_out]).argmax(1) == labels[held_out]
            print(f"epoch {epoch}: loss {loss.item():.3f}, accuracy {is_right.float().mean().item():.3f}")
        print(devabs.stats(step))


if __name__ == "__main__":
    main(*sys.argv[1:])
