"""The models of the explanation table: a head on ResNet-18, and for pets two case-based models.

Those for the birds come from `casebased_training.py`.
"""

from pathlib import Path

import torch
from common import arguments
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import DataLoader

import pcx
from pcx.casebased.files.config import train_from_config
from pcx.data.layouts import open_split

CONFIGS = Path(__file__).parents[1] / "examples/configs"


def with_new_head(name, batches):
    model = pcx.load_model(name)
    model.fc = nn.Identity()
    with torch.no_grad():
        features, labels = map(torch.cat, zip(*((model(x), y) for x, y in batches), strict=True))
    head = LogisticRegression(max_iter=1000).fit(features, labels)
    model.fc = nn.Linear(*head.coef_.T.shape)
    model.fc.load_state_dict(
        {"weight": torch.tensor(head.coef_), "bias": torch.tensor(head.intercept_)}
    )
    return model


if __name__ == "__main__":
    options = arguments(__doc__, sets=["cub20", "pets"])
    for name in options.sets:
        batches = DataLoader(open_split(options.data / name, "train", pcx.Preprocessing()), 16)
        (folder := options.cache / name).mkdir(parents=True, exist_ok=True)
        torch.save(
            with_new_head("timm/resnet18.tv_in1k", batches).state_dict(), folder / "plain.pt"
        )
        for kind in ("protopnet", "prototree") if name == "pets" else ():
            config = CONFIGS / f"cub_{kind}.yaml"
            trained = train_from_config(config, folder / kind, options.data / name, "cpu", False)
            print(f"{name}, {kind}: {trained.test_accuracy:.1%}", flush=True)
