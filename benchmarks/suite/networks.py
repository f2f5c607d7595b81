"""Small networks of many makes, and their training."""

import itertools

import timm
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn import functional

import pcx
from suite.data import VOCABULARY


def _blocks(widths, conv=nn.Conv2d, norm=nn.BatchNorm2d, kernel=3):
    pairs = itertools.pairwise(widths)
    return [nn.Sequential(conv(a, b, kernel, 2, kernel // 2), norm(b), nn.ReLU()) for a, b in pairs]


def pooled_cnn(x, classes):
    blocks = _blocks([x.shape[1], 16, 32, 64])
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def pooling_cnn(x, classes):
    layers = []
    for a, b in itertools.pairwise([x.shape[1], 12, 24, 48]):
        layers += [nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, classes))


def flattened_cnn(x, classes):
    body = nn.Sequential(*_blocks([x.shape[1], 16, 32, 64]), nn.Flatten())
    return nn.Sequential(*body, nn.Linear(body(x[:2]).shape[1], classes))


def signal_cnn(x, classes):
    blocks = _blocks([x.shape[1], 16, 32, 32], nn.Conv1d, nn.BatchNorm1d, 7)
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(32, classes))


def mlp(x, classes, activation=nn.ReLU, widths=(64, 64)):
    sizes, layers = [x[0].numel(), *widths], [nn.Flatten()]
    for a, b in itertools.pairwise(sizes):
        layers += [nn.Linear(a, b), activation()]
    return nn.Sequential(*layers, nn.Linear(sizes[-1], classes))


def tanh_mlp(x, classes):
    return mlp(x, classes, nn.Tanh, (128, 64, 32))


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(4, width)

    def forward(self, x):
        return functional.silu(x + self.norm(self.conv(x)))


def residual_cnn(x, classes):
    """With pooling, GroupNorm and a hidden dense layer."""
    body = nn.Sequential(
        nn.Conv2d(x.shape[1], 16, 3, 2, 1),
        Residual(16),
        nn.Conv2d(16, 32, 3, 2, 1),
        Residual(32),
        nn.MaxPool2d(2),
        nn.Flatten(),
    )
    head = nn.Linear(body(x[:2]).shape[1], 64), nn.SiLU(), nn.Linear(64, classes)
    return nn.Sequential(*body, *head)


def small_vit(x, classes):
    shape = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 3, "num_heads": 3}
    return timm.models.VisionTransformer(num_classes=classes, mlp_ratio=2, **shape)


class TextCNN(nn.Module):
    def __init__(self, x, classes):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 32, padding_idx=0)
        self.conv = nn.Sequential(nn.Conv1d(32, 64, 3, padding=1), nn.ReLU())
        self.head = nn.Linear(64, classes)
        self.embed.weight.data *= 0.3

    def forward(self, tokens):
        return self.head(self.conv(self.embed(tokens).transpose(1, 2)).mean(2))


class TextGRU(nn.Module):
    def __init__(self, x, classes):
        super().__init__()
        self.embed, self.gru = nn.Embedding(VOCABULARY, 24), nn.GRU(24, 24, batch_first=True)
        self.hidden, self.head = nn.Sequential(nn.Linear(24, 32), nn.ReLU()), nn.Linear(32, classes)

    def forward(self, tokens):
        return self.head(self.hidden(self.gru(self.embed(tokens))[0].mean(1)))


class BagOfWords(nn.Module):
    def __init__(self, x, classes):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 48), nn.Linear(32, classes)
        self.hidden = nn.Sequential(nn.Linear(48, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU())

    def forward(self, tokens):
        return self.head(self.hidden(self.embed(tokens).mean(1)))


def pretrained(name, side=None):
    """A maker of the named network, with a new head, which resizes its inputs to `side`."""

    def make(x, classes):
        network = timm.create_model(name, pretrained=True, num_classes=classes)
        return network if side is None else nn.Sequential(nn.Upsample(side), network)

    return make


class DINOv2(nn.Module):
    def __init__(self, x, classes):
        from transformers import AutoModel

        super().__init__()
        self.backbone = AutoModel.from_pretrained("facebook/dinov2-small")
        self.head = nn.Linear(384, classes)

    def forward(self, x):
        return self.head(self.backbone(x).last_hidden_state[:, 0])


def imagenet_resnet(outputs):
    """A maker of the stock ResNet-18, cut to these outputs."""

    def make(x, classes):
        network = pcx.load_model("timm/resnet18.tv_in1k")
        head = nn.Linear(512, classes)
        head.load_state_dict({k: v[outputs] for k, v in network.fc.state_dict().items()})
        network.fc = head
        return network

    return make


def as_it_is(model, x, y):
    pass


def head_only(model, x, y):
    """Logistic regression on the frozen features."""
    head, features = [m for m in model.modules() if isinstance(m, nn.Linear)][-1], []
    with torch.no_grad(), head.register_forward_pre_hook(lambda _, a: features.append(a[0])):
        for batch in x.split(32):
            model.eval()(batch)
    probe = LogisticRegression(max_iter=500).fit(torch.cat(features), y)
    weight, bias = torch.tensor(probe.coef_), torch.tensor(probe.intercept_)
    if len(weight) == 1:
        weight, bias = torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
    head.load_state_dict({"weight": weight, "bias": bias})


def training(epochs, rate=2e-3, until=None, augment=False, smoothing=0.0):
    """Adam for some epochs, or `until` a training accuracy is reached."""

    def train(model, x, y):
        optimiser = torch.optim.Adam(model.parameters(), rate)
        for _ in range(epochs):
            right = 0
            for rows in torch.randperm(len(x)).tensor_split(-(-len(x) // 64)):
                logits = model.train()(_augmented(x[rows]) if augment else x[rows])
                optimiser.zero_grad()
                functional.cross_entropy(logits, y[rows], label_smoothing=smoothing).backward()
                optimiser.step()
                right += int((logits.argmax(1) == y[rows]).sum())
            if until is not None and right >= until * len(x):
                break

    return train


def _augmented(x):
    x = x.roll(torch.randint(-2, 3, (2,)).tolist(), (2, 3))
    return torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x, x.flip(3))
