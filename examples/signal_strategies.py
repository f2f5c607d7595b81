"""Prototypes of a 1-D network: a machine can be faulty in two ways, and pcx finds both."""

import torch
from torch import nn

import pcx


def recordings(count):
    """A hum, which for faulty machines has either a knock or a whine on top."""
    time, kind = torch.linspace(0, 1, 256), torch.arange(count) % 4
    signals = torch.sin(25 * time + 6 * torch.rand(count, 1)) + 0.1 * torch.randn(count, 256)
    signals[kind == 1] += 3 * torch.exp(-(((time - torch.rand(count, 1)) / 0.01) ** 2))[kind == 1]
    signals[kind == 3] += 0.5 * torch.sin(300 * time)
    return signals[:, None], kind % 2


torch.manual_seed(0)
x, y = recordings(800)
model = nn.Sequential(
    nn.Conv1d(1, 16, 9), nn.ReLU(), nn.Conv1d(16, 24, 9, stride=2), nn.BatchNorm1d(24), nn.ReLU(),
    nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(24, 2),
)  # fmt: skip
optimiser = torch.optim.Adam(model.parameters(), 0.003)
for rows in torch.randint(len(x), (200, 32)):
    optimiser.zero_grad()
    nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
    optimiser.step()

run = pcx.PCX(model, n_prototypes=2, class_names=["healthy", "faulty"]).fit((x, y))
run.plot.prototypes("faulty", samples=4).savefig("signal_prototypes.png")
print("New recordings:", run.predict(recordings(400)[0]).headline())
print("A dead sensor: ", run.predict(0.1 * torch.randn(100, 1, 256)).headline())
