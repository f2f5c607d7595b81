"""Small detectors and a segmenter without biases, so that relevance is conserved exactly."""

import torch
from torch import nn

from pcx.relevance.outputs import Candidates


def block(inputs, outputs, stride=2):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.ReLU())


def cell_boxes(level, stride):
    """A box of twice the stride around each cell of a feature map."""
    rows, columns = (torch.arange(length, device=level.device) for length in level.shape[2:])
    centres = (torch.cartesian_prod(rows, columns).flip(1) + 0.5) * stride
    return torch.cat([centres - stride, centres + stride], 1).expand(len(level), -1, -1)


class GridDetector(nn.Module):
    """One anchor for each cell of two pyramid levels, with the strides 4 and 8."""

    def __init__(self, classes=3, width=12):
        super().__init__()
        self.stem = nn.Sequential(block(3, 8), block(8, width))
        self.down = block(width, width)
        self.fine = block(width, width, 1)
        self.coarse = block(width, width, 1)
        self.classify = nn.Conv2d(width, classes, 3, padding=1, bias=False)

    def forward(self, x):
        x = self.stem(x)
        levels = {4: self.fine(x), 8: self.coarse(self.down(x))}
        logits = [self.classify(level).flatten(2).mT for level in levels.values()]
        boxes = [cell_boxes(level, stride) for stride, level in levels.items()]
        return Candidates(torch.cat(boxes, 1), torch.cat(logits, 1))


class QueryDetector(nn.Module):
    """Learned queries that attend to a feature map. It suppresses nothing."""

    def __init__(self, classes=3, width=12, queries=5):
        super().__init__()
        self.backbone = nn.Sequential(block(3, 8), block(8, width))
        self.encoder = nn.Linear(width, width, bias=False)
        self.queries = nn.Parameter(20 * torch.randn(queries, width))
        self.values = nn.Linear(width, width, bias=False)
        self.decoder = nn.Sequential(nn.Linear(width, width, bias=False), nn.ReLU())
        self.classify = nn.Linear(width, classes, bias=False)

    def forward(self, x):
        features = self.backbone(x)
        tokens = self.encoder(features.flatten(2).mT)
        attention = (self.queries @ tokens.mT).softmax(-1)
        logits = self.classify(self.decoder(attention @ self.values(tokens)))
        return Candidates(attention @ cell_boxes(features, 4).to(x), logits, logits.sigmoid())


class Segmenter(nn.Module):
    """A U-Net of two levels. `end` is applied to its logits."""

    def __init__(self, classes=3, width=12, end=None):
        super().__init__()
        self.stem = block(3, 8, 1)
        self.down = block(8, width)
        self.up = block(8 + width, width, 1)
        self.classify = nn.Conv2d(width, classes, 1, bias=False)
        self.end = end or nn.Identity()

    def forward(self, x):
        fine = self.stem(x)
        coarse = nn.functional.interpolate(self.down(fine), fine.shape[2:], mode="bilinear")
        return self.end(self.classify(self.up(torch.cat([fine, coarse], 1))))
